"""Where a drawn case runs: on the simulator, or on the local GPU. Both write to NumPy arrays in place."""

import contextlib

import numpy as np
import tvm
from numpy.lib.array_utils import byte_bounds
from support.gemms import target
from support.simulated_gpu import tensor_at

import tirx_cuda
from tirx_cuda.backend import driver
from tirx_cuda.backend.targets import CHIPS

_ALIGNMENT = 64


class Simulator:
    """It runs the chip that the case drew."""

    def target(self, chip):
        return target(chip)

    def run(self, kernel, *arguments, seed=0):
        kernel.simulate(*arguments, seed=seed)

    def matmul(self, chip, **arguments):
        tirx_cuda.matmul(**arguments, simulate=target(chip))


class LocalGpu:
    """A case that drew this GPU's architecture uses a few SMs, as on the simulator. Other cases use all of them."""

    def target(self, chip):
        local = driver.local_chip()
        return target(local.name) if CHIPS[chip].arch == local.arch else target(local.name, local.sms)

    def run(self, kernel, *arguments, seed=0):
        with _mirrored(arguments) as tensors:
            kernel(*tensors)

    def matmul(self, chip, **arguments):
        with _mirrored(arguments.values()) as tensors:
            tirx_cuda.matmul(**dict(zip(arguments, tensors, strict=True)))


SIMULATOR = Simulator()


@contextlib.contextmanager
def _mirrored(arguments):
    """Give each array as a tensor on the GPU, with the same strides, alignment and overlaps.

    The whole of each array's memory is copied back afterwards, so that a stray write shows.
    """
    copies, tensors = {}, []
    for argument in arguments:
        if not isinstance(argument, np.ndarray):
            tensors.append(argument)
            continue
        owner = argument
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        start, _ = byte_bounds(owner)
        if start not in copies:
            memory = owner.ravel("K").view(np.uint8)
            padding = np.zeros(_ALIGNMENT + start % _ALIGNMENT, np.uint8)
            copies[start] = memory, len(padding), tvm.runtime.tensor(np.concatenate([padding, memory]), tvm.cuda())
        _, offset, copy = copies[start]
        tensors.append(tensor_at(copy.data_ptr() + offset + argument.ctypes.data - start, argument))
    try:
        yield tensors
    finally:
        for memory, offset, copy in copies.values():
            memory[...] = copy.numpy()[offset:]
