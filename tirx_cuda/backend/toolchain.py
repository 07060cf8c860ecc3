"""NVRTC, ptxas and nvdisasm, from NVIDIA's wheels."""

import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ToolchainError
from .accumulator_reuse import with_reuses_separated
from .compiler_errors import explain_nvrtc, explain_ptxas
from .driver import cuda_home
from .shared_pieces import comments_in
from .source_lines import annotate_ptx

# The definitions from host headers that NVRTC lacks.
_PRELUDE = """\
typedef struct alignas(64) CUtensorMap_st { unsigned long long opaque[16]; } CUtensorMap;
#define INFINITY __int_as_float(0x7f800000)
#define TIRX_CUDA
"""
_FEW_KERNELS = 8
# The PTX version of our ptxas. NVRTC may be older, but it passes inline assembly through without parsing it.
_PTX_VERSION = ".version 9.2"
# TVM includes libcu++ for eight typedefs, and that header takes longer to compile than a GEMM.
_LIBCUDACXX = re.compile(r"  #include <cuda/std/cstdint>\n.*?\n  }\n", re.DOTALL)
_TYPEDEFS = "".join(
    f"typedef signed {name} int{bits}_t; typedef unsigned {name} uint{bits}_t;\n"
    for name, bits in (("char", 8), ("short", 16), ("int", 32), ("long long", 64))
)


class Resources(NamedTuple):
    registers: int
    spill_bytes: int
    static_shared_bytes: int


class Binary(NamedTuple):
    ptx: str
    cubin: bytes
    log: str  # ptxas's report

    def resources(self, kernel: str) -> Resources:
        report = self.log.partition(f"Compiling entry function '{kernel}'")[2].partition("Compiling")[0]
        patterns = (r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes smem")
        return Resources(*(int(found[1]) if (found := re.search(pattern, report)) else 0 for pattern in patterns))


def tool(name: str) -> Path:
    path = cuda_home() / "bin" / name
    if not path.exists():
        raise ToolchainError(f"{path} is missing. Run `tirx-cuda doctor` to see how to mend it.")
    return path


def stock_environment() -> dict[str, str]:
    """Return the environment with which TVM compiles its own CUDA targets from the wheels' headers, with no toolkit."""
    include = shlex.quote(f"-I{cuda_home() / 'include' / 'cccl'}")
    return {"CUDA_PATH": str(cuda_home()), "TVM_CUDA_NVRTC_EXTRA_OPTS": include}


def compile_cuda(source: str, arch: str) -> Binary:
    """Compile CUDA source. The cubin is assembled from exactly the PTX that is returned, which the simulator runs."""
    lean = _LIBCUDACXX.sub(_TYPEDEFS, source, count=1)
    source = _PRELUDE + (source if "std::" in lean or "<cuda/" in lean or "<cooperative" in lean else lean)
    ptx = with_reuses_separated(with_toolchain_version(_nvrtc(source, arch)))
    return assemble(annotate_ptx(ptx, source) + comments_in(source), arch)


def with_toolchain_version(ptx: str) -> str:
    """Replace the `.version` directive by the version of our ptxas."""
    return re.sub(r"^[ \t]*\.version\s+[\d.]+", _PTX_VERSION, ptx, count=1, flags=re.MULTILINE)


def assemble(ptx: str, arch: str, *options: str) -> Binary:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernel.ptx").write_text(ptx, encoding="utf-8")
        command = [str(tool("ptxas")), f"--gpu-name={arch}", "--verbose", "kernel.ptx", "--output-file=kernel.cubin"]
        # Uses all cores, and gives the same code.
        command += ["--split-compile=0"] * (ptx.count(".entry ") > _FEW_KERNELS)
        done = subprocess.run([*command, *options], cwd=scratch, capture_output=True, text=True, check=False)
        if done.returncode:
            raise ToolchainError(f"ptxas refused the kernel for {arch}:\n{explain_ptxas(done.stderr, ptx)}")
        return Binary(ptx, Path(scratch, "kernel.cubin").read_bytes(), done.stdout + done.stderr)


def disassemble(cubin: bytes, *options: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        done = subprocess.run(
            [tool("nvdisasm"), "--print-code", *options, file.name], capture_output=True, text=True, check=False
        )
    if done.returncode:
        raise ToolchainError(f"nvdisasm refused the cubin:\n{done.stderr}")
    return done.stdout


def _nvrtc(source: str, arch: str) -> str:
    from cuda.bindings import nvrtc

    def fetch(size_of: Any, copy: Any) -> str:
        text = b" " * size_of(program)[1]
        copy(program, text)
        return str(text.rstrip(b"\0").decode(errors="replace"))

    include = cuda_home() / "include"
    options = [
        f"--gpu-architecture={arch.replace('sm_', 'compute_')}",
        "--device-as-default-execution-space",
        "--device-int128",
        "--generate-line-info",
        "--no-cache",
        f"--include-path={include}",
        f"--include-path={include / 'cccl'}",
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, None, None)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise ToolchainError(f"NVRTC refused the kernel for {arch}:\n{explain_nvrtc(log, source)}")
        return fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
