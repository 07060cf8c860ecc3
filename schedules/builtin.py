"""The package's own number formats and templates. Where estimates tie, the one that is listed first wins."""

from .attention import ATTENTION_PARTS
from .computed import COMPUTED_PARTS
from .core.registry import register_own
from .experts import EXPERT_TEMPLATES
from .formats.dense import DENSE_FORMATS
from .formats.int4 import Int4
from .formats.sub_byte import SUB_BYTE_FORMATS
from .gemm.sm80.portable import PortableTemplate
from .gemm.sm90.persistent import HopperTemplate
from .gemm.sm90.split_k import HopperSplitKTemplate
from .gemm.sm90.variants import HopperRepackTemplate, HopperStreamKTemplate
from .gemm.sm100.persistent import BlackwellTemplate
from .gemm.sm100.split_k import BlackwellSplitKTemplate
from .gemm.sm100.variants import BlackwellRepackTemplate, BlackwellStreamKTemplate
from .outputs.templates import BlackwellOutputsTemplate, HopperOutputsTemplate, PortableOutputsTemplate
from .quantizers.kernel import DEQUANTIZE, QUANTIZE
from .sparse import SPARSE_PARTS
from .weight_only_parts import WEIGHT_ONLY_PARTS

register_own(
    *DENSE_FORMATS,
    *SUB_BYTE_FORMATS,
    Int4(),
    HopperTemplate(),
    HopperSplitKTemplate(),
    HopperStreamKTemplate(),
    BlackwellTemplate(),
    BlackwellSplitKTemplate(),
    BlackwellStreamKTemplate(),
    HopperRepackTemplate(),
    BlackwellRepackTemplate(),
    PortableTemplate(),
    *WEIGHT_ONLY_PARTS,
    QUANTIZE,
    DEQUANTIZE,
    HopperOutputsTemplate(),
    BlackwellOutputsTemplate(),
    PortableOutputsTemplate(),
    *EXPERT_TEMPLATES,
    *SPARSE_PARTS,
    *COMPUTED_PARTS,
    *ATTENTION_PARTS,
)
