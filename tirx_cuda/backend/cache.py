"""Compiled kernels on disk. An entry is a zip file that appears whole or not at all, so there is no lock to leak."""

import contextlib
import functools
import hashlib
import itertools
import os
import shutil
import time
import warnings
import zipfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import platformdirs

from ..files import PARTIAL_SUFFIX, replacing

Entry = dict[str, bytes]

MAX_BYTES = 1 << 30  # some ten thousand kernels
_WRITES_BETWEEN_SWEEPS = 100
_ABANDONED_SECONDS = 3600  # no living writer takes so long
_writes = itertools.count()


def folder() -> Path:
    return Path(os.environ.get("TIRX_CUDA_CACHE") or platformdirs.user_cache_dir("tirx-cuda")).expanduser()


@functools.cache
def compiler_fingerprint() -> bytes:
    """Changes with anything that can change a kernel, which in a checkout includes an edit to this package."""
    package = Path(__file__).parent.parent
    tools = ("apache-tvm", "apache-tvm-ffi", "nvidia-cuda-nvrtc", "nvidia-cuda-nvcc")
    digest = hashlib.sha256(" ".join(map(version, tools)).encode())
    for part in ("backend", "enums", "ffi", "frontends", "numerics", "nvgpu", "nvvm", "planning", "schedules"):
        for path in sorted(each for suffix in ("py", "csv", "ll") for each in (package / part).rglob(f"*.{suffix}")):
            digest.update(path.read_bytes())
    digest.update((package / "workarounds.py").read_bytes())
    return digest.digest()


def cached(key: str, make: Callable[[], Entry]) -> Entry:
    """The entry stored under `key`. One that is missing or damaged is made, and stored."""
    digest = hashlib.sha256(compiler_fingerprint() + key.encode()).hexdigest()
    path = folder() / "kernels" / f"{digest}.zip"
    if (entry := _read(path)) is None:
        entry = make()
        try:
            _write(path, entry)
            if next(_writes) % _WRITES_BETWEEN_SWEEPS == 0:
                _sweep(path.parent)
        except OSError as error:
            warnings.warn(
                f"The kernel was not cached: {error}. Set TIRX_CUDA_CACHE to a writable folder.", stacklevel=2
            )
    return entry


def _listing(path: Path, entry: Entry) -> bytes:
    """zip checks each file's bytes, but not that none is missing, nor that the entry is the one asked for."""
    return " ".join([path.stem, *entry]).encode()


def _read(path: Path) -> Entry | None:
    try:
        with zipfile.ZipFile(path) as archive:
            with contextlib.suppress(OSError):  # a shared cache may be read-only
                path.touch()  # the entries that were used last stay longest
            entry = {name: archive.read(name) for name in archive.namelist()}
            return entry if archive.comment == _listing(path, entry) else None
    except Exception:  # damage shows as any of a dozen types
        return None


def _write(path: Path, entry: Entry) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.comment = _listing(path, entry)
        for name, data in entry.items():
            archive.writestr(name, data)


def _sweep(kernels: Path) -> None:
    """Removes what killed writers left, and the entries beyond the limit that have gone unused the longest."""
    entries = []
    for path in kernels.iterdir():
        with contextlib.suppress(FileNotFoundError):  # others sweep too
            status = path.stat()
            if path.suffix == ".zip":
                entries.append((status.st_mtime, status.st_size, path))
            elif path.suffix == PARTIAL_SUFFIX and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(path, ignore_errors=True)
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > MAX_BYTES:
            path.unlink(missing_ok=True)
