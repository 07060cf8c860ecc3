"""The descriptors that tensor-core and TMA instructions read, with the rules of the PTX ISA and the driver."""

from .instruction import decode_instr_descriptor, encode_instr_descriptor
from .shared import encode_smem_descriptor
from .tensor_map import check_tensor_map

__all__ = ["check_tensor_map", "decode_instr_descriptor", "encode_instr_descriptor", "encode_smem_descriptor"]
