"""The package's own number formats and templates. Where estimates tie, the one that is listed first wins."""

from .attention import ATTENTION_PARTS
from .computed import COMPUTED_TEMPLATES
from .conv import CONV_TEMPLATES
from .core.registry import register_own
from .experts import EXPERT_TEMPLATES
from .formats.dense import DENSE_FORMATS
from .formats.int4 import Int4
from .formats.packed_floats import PACKED_FLOATS
from .formats.packed_integers import PACKED_INTEGERS
from .formats.sparse import SPARSE_FORMATS
from .formats.sub_byte import SUB_BYTE_FORMATS
from .gemm.packed.few_rows import FewRowsPackedTemplate
from .gemm.sm80.packed import PortablePackedTemplate
from .gemm.sm80.portable import PortableTemplate
from .gemm.sm80.weight_only import PortableWeightOnlyTemplate
from .gemm.sm90.packed import HopperPackedTemplate
from .gemm.sm90.persistent import HopperTemplate
from .gemm.sm90.split_k import HopperSplitKTemplate
from .gemm.sm90.variants import HopperRepackTemplate, HopperStreamKTemplate
from .gemm.sm100.packed import BlackwellPackedTemplate
from .gemm.sm100.persistent import BlackwellTemplate
from .gemm.sm100.promoted import BlackwellPromotedTemplate
from .gemm.sm100.split_k import BlackwellSplitKTemplate
from .gemm.sm100.variants import BlackwellRepackTemplate, BlackwellStreamKTemplate
from .outputs.templates import BlackwellOutputsTemplate, HopperOutputsTemplate, PortableOutputsTemplate
from .quantizers.kernel import DEQUANTIZE, QUANTIZE
from .sparse import SPARSE_TEMPLATES

register_own(
    *DENSE_FORMATS,
    *SUB_BYTE_FORMATS,
    Int4(),
    *PACKED_INTEGERS,
    *PACKED_FLOATS,
    *SPARSE_FORMATS,
    HopperTemplate(),
    HopperSplitKTemplate(),
    HopperStreamKTemplate(),
    BlackwellTemplate(),
    BlackwellSplitKTemplate(),
    BlackwellStreamKTemplate(),
    HopperRepackTemplate(),
    BlackwellRepackTemplate(),
    PortableTemplate(),
    BlackwellPromotedTemplate(),
    HopperPackedTemplate(),
    BlackwellPackedTemplate(),
    FewRowsPackedTemplate(),
    PortablePackedTemplate(),
    PortableWeightOnlyTemplate(),
    QUANTIZE,
    DEQUANTIZE,
    HopperOutputsTemplate(),
    BlackwellOutputsTemplate(),
    PortableOutputsTemplate(),
    *EXPERT_TEMPLATES,
    *SPARSE_TEMPLATES,
    *COMPUTED_TEMPLATES,
    *CONV_TEMPLATES,
    *ATTENTION_PARTS,
)
