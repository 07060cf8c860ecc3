import re

from tirx_cuda.backend import toolchain

NEEDS_PTX_9_2 = """
extern "C" __global__ void widen(unsigned* y, unsigned short x) {
  asm("cvt.rn.bf16x2.e4m3x2 %0, %1;" : "=r"(*y) : "h"(x));
}
"""


def test_the_newest_instructions_assemble_behind_an_older_nvrtc(monkeypatch):
    nvrtc = toolchain._nvrtc
    monkeypatch.setattr(toolchain, "_nvrtc", lambda *args: re.sub(r"\.version \S+", ".version 9.0", nvrtc(*args)))
    assert toolchain.compile_cuda(NEEDS_PTX_9_2, "sm_100a").cubin.startswith(b"\x7fELF")
