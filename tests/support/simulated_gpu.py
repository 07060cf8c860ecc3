"""The simulated GPU in tests. It must be in a process from the start, so they run in one of their own.

This file imports the package only where it must, since some of those processes are to do without it.
"""

import ctypes
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

WITHOUT_PLUGIN = "import importlib.metadata; importlib.metadata.entry_points = lambda **_: []\n"
_LISTENER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int)


def environment(chip="h100", sms=4):
    """Unlike `tirx-cuda simulate`, it gives stock TVM no toolkit, so that a need for one shows."""
    from tirx_cuda.backend.chips import PARTS
    from tirx_cuda.simulated_gpu import library

    return library.environment(PARTS[chip].with_sms(sms))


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


_cubins = {}  # by module, which outlives a test


class Recorder:
    """Makes the machine one with these GPUs, and records each call on its way to the simulator."""

    def __init__(self, *, simulate=True):
        self.calls, self.launches, self.maps = [], [], []
        self._simulate, self._library = simulate, ctypes.CDLL("libcuda.so.1")
        self._slot, self._listener = (
            ctypes.c_void_p.in_dll(self._library, "simulated_listener"),
            _LISTENER(self._listen),
        )
        self._device, self._slot.value = self._slot.value, ctypes.cast(self._listener, ctypes.c_void_p).value
        self.plug_in(90)

    def plug_in(self, *capabilities, name=None, sms=4):
        """They pass for real ones."""
        name = name or {80: "NVIDIA A100", 86: "NVIDIA A10", 100: "NVIDIA B200"}.get(
            [*capabilities, 0][0], "NVIDIA H100"
        )
        ctypes.c_int.in_dll(self._library, "simulated_gpus").value = len(capabilities)
        ctypes.c_int.in_dll(self._library, "simulated_sms").value = sms
        (ctypes.c_int * 8).in_dll(self._library, "simulated_capabilities")[: len(capabilities)] = capabilities
        (ctypes.c_char * 64).in_dll(self._library, "simulated_name").value = name.encode()
        self._library.cudaSetDevice(0)
        if driver := sys.modules.get("tirx_cuda.backend.driver"):
            driver.local_chip.cache_clear()

    def close(self):
        self._slot.value = self._device

    @property
    def current_device(self):
        index = ctypes.c_int()
        self._library.cudaGetDevice(ctypes.byref(index))
        return index.value

    def _listen(self, name, words, count):
        self.calls.append(name.decode())
        getattr(self, f"_{name.decode()}", lambda *_: None)(*words[:count])
        is_passed_on = self._device and (self._simulate or name != b"launch")
        return _LISTENER(self._device)(name, words, count) if is_passed_on else 0

    def _load(self, module, image, size):
        _cubins[module] = ctypes.string_at(image, size)

    def _encode(self, slot, dtype, rank, address, dims, strides, box, steps, *options):
        wide = _read(ctypes.c_uint64, dims, rank), _read(ctypes.c_uint64, strides, rank - 1)
        narrow = (_read(ctypes.c_uint32, pointer, rank) for pointer in (box, steps))
        self.maps.append(TensorMap(address, dtype, *wide, *narrow, *options[:3]))

    def _launch(self, module, name, parameters, shared_bytes, dependent, stream, device, *sizes):
        name, shape = ctypes.string_at(name).decode(), (sizes[:3], sizes[3:6], sizes[6:])
        self.launches.append(Launch(_cubins[module], name, *shape, shared_bytes, bool(dependent), stream, device))


def view(tensor, shape, strides):
    """Of a tensor on the GPU, with strides in elements."""
    import numpy as np

    first = np.empty(1, str(tensor.dtype))
    layout = np.lib.stride_tricks.as_strided(first, shape, [step * first.itemsize for step in strides])
    return tensor_at(tensor.data_ptr(), layout)


def as_if_on_gpu(array):
    """A tensor over the array's memory, whose device is GPU 0."""
    return tensor_at(array.ctypes.data, array)


def tensor_at(address, layout):
    """A tensor at an address of GPU 0, with the shape, strides and dtype of a NumPy array."""
    import tvm_ffi

    capsule = layout.view(f"uint{8 * layout.itemsize}").__dlpack__(max_version=(1, 0))  # NumPy exports no bfloat16
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    header = _DLPackHeader.from_address(get(capsule, b"dltensor_versioned"))
    header.data, header.device_type = address, tvm_ffi.DLDeviceType.kDLCUDA
    header.type_code = tvm_ffi.dtype(str(layout.dtype)).type_code
    return tvm_ffi.from_dlpack(capsule)


class _DLPackHeader(ctypes.Structure):
    """The first fields of a `DLManagedTensorVersioned`."""

    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("version", "manager", "deleter", "flags", "data")),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")),
        ("type_code", ctypes.c_uint8),
    )


def run_python(code, *arguments, env):
    """What it prints. TVM would import PyTorch, which is slow."""
    command = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{code}", *map(str, arguments)]
    env = env | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_command(env, *arguments):
    code = "import sys; sys.modules['torch'] = None; from tirx_cuda.cli import main; main()"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=900, check=False)
