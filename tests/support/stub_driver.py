"""A stand-in for NVIDIA's driver, so that the real launch path runs with no GPU.

It must be in a process from the start, so the tests that use it run in one of their own: see tests/driver/.
Each launch is recorded as the driver got it, and then its PTX runs on the simulator with those very arguments.
"""

import ctypes
import os
import re
import shlex
import subprocess
import sys
import zipfile
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import numpy as np

CUDA_HOME = Path(distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13"))
WITHOUT_PLUGIN = "import importlib.metadata; importlib.metadata.entry_points = lambda **_: []\n"
_LISTENER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int)
_UNKNOWN_ERROR = 999


def environment(folder):
    """Builds the stub, and returns the environment of a process that has it, and the wheels as stock TVM's toolkit."""
    library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_suffix(".c")
    options = ["-shared", "-fPIC", "-O1", "-Wl,-soname,libcuda.so.1", f"-I{CUDA_HOME}/include"]
    subprocess.run(["cc", *options, source, "-o", library], check=True)
    toolkit = {"CUDA_PATH": str(CUDA_HOME), "TVM_CUDA_NVRTC_EXTRA_OPTS": shlex.quote(f"-I{CUDA_HOME}/include/cccl")}
    return os.environ | toolkit | {"LD_PRELOAD": str(library)}


class TensorMap(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled."""

    address: int
    dtype: int
    dims: tuple
    strides: tuple
    box: tuple
    element_strides: tuple
    interleave: int
    swizzle: int
    oob_fill: int


class Launch(NamedTuple):
    cubin: bytes
    name: str
    grid: tuple
    block: tuple
    cluster: tuple
    shared_bytes: int
    dependent: bool
    stream: int
    device: int


def _read(ctype, address, count):
    return tuple((ctype * count).from_address(address))


class StubDriver:
    """Makes the machine one with these GPUs, and records what is asked of them."""

    def __init__(self, *, simulate=True):
        self.calls, self.launches, self.maps, self.failures = [], [], [], []
        self._simulate, self._sizes, self._library = simulate, {}, ctypes.CDLL("libcuda.so.1")
        self._listener = _LISTENER(self._listen)
        ctypes.c_void_p.in_dll(self._library, "stub_listener").value = ctypes.cast(
            self._listener, ctypes.c_void_p
        ).value
        self.plug_in(90)

    def plug_in(self, *capabilities, name="NVIDIA H100", sms=4):
        ctypes.c_int.in_dll(self._library, "stub_gpus").value = len(capabilities)
        ctypes.c_int.in_dll(self._library, "stub_sms").value = sms
        (ctypes.c_int * 8).in_dll(self._library, "stub_capabilities")[: len(capabilities)] = capabilities
        (ctypes.c_char * 64).in_dll(self._library, "stub_name").value = name.encode()
        self._library.cudaSetDevice(0)

    def close(self):
        ctypes.c_void_p.in_dll(self._library, "stub_listener").value = None

    @property
    def current_device(self):
        index = ctypes.c_int()
        self._library.cudaGetDevice(ctypes.byref(index))
        return index.value

    def _listen(self, name, words, count):
        self.calls.append(name.decode())
        try:
            getattr(self, f"_{name.decode()}", lambda *_: None)(*words[:count])
        except Exception as error:
            self.failures.append(error)
            return _UNKNOWN_ERROR
        return 0

    def _allocate(self, address, size):
        self._sizes[address] = size

    def _free(self, address):
        self._sizes.pop(address, None)

    def _encode(self, slot, dtype, rank, address, dims, strides, box, steps, *options):
        ctypes.c_uint64.from_address(slot).value = len(self.maps)
        wide = _read(ctypes.c_uint64, dims, rank), _read(ctypes.c_uint64, strides, rank - 1)
        narrow = (_read(ctypes.c_uint32, each, rank) for each in (box, steps))
        self.maps.append(TensorMap(address, dtype, *wide, *narrow, *options))

    def _launch(self, image, size, name, parameters, shared_bytes, dependent, stream, device, *sizes):
        cubin, name = ctypes.string_at(image, size), ctypes.string_at(name).decode()
        launch = Launch(cubin, name, sizes[:3], sizes[3:6], sizes[6:], shared_bytes, bool(dependent), stream, device)
        self.launches.append(launch)
        if self._simulate:
            self._run(launch, parameters)

    def _run(self, launch, parameters):
        from tirx_cuda import sim

        ptx = _ptx_of(launch.cubin)
        declarations = re.search(rf"\.entry {launch.name}\((.*?)\)", ptx, re.DOTALL)[1].split(",")
        places = _read(ctypes.c_uint64, parameters, len(declarations))
        shape = {name: getattr(launch, name) for name in ("grid", "block", "cluster", "shared_bytes", "dependent")}
        sim.launch(ptx, kernel=launch.name, args=list(map(self._argument, declarations, places)), **shape)

    def _argument(self, declaration, place):
        from tirx_cuda import sim

        if "[128]" in declaration:
            fields = self.maps[ctypes.c_uint64.from_address(place).value]._asdict()
            return sim.TensorMap(self._memory(fields.pop("address")), **fields)
        size = int(re.search(r"\.[bfsu](\d+)", declaration)[1]) // 8
        value = np.frombuffer(ctypes.string_at(place, size), f"u{size}")[0]
        memory = self._memory(int(value)) if size == 8 else None
        return value if memory is None else memory

    def _memory(self, address):
        """From here to the end of the allocation."""
        for start, size in self._sizes.items():
            if start <= address < start + size:
                return np.ctypeslib.as_array((ctypes.c_uint8 * (start + size - address)).from_address(address))
        return None


def _ptx_of(cubin):
    """The cache holds each cubin beside the PTX that it was assembled from."""
    for path in Path(os.environ["TIRX_CUDA_CACHE"]).glob("kernels/*.zip"):
        with zipfile.ZipFile(path) as entry:
            if "kernel.cubin" in entry.namelist() and entry.read("kernel.cubin") == cubin:
                return entry.read("kernel.ptx").decode()
    raise LookupError("The driver got a cubin that tirx-cuda did not make.")


def run_python(code, *arguments, env):
    """What it prints. TVM would import PyTorch, which is slow, and whose CUDA build must not meet the stub."""
    command = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{code}", *map(str, arguments)]
    env = env | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
