"""The GEMMs for 2:4 sparse weights. Only an MMA's A can be sparse, so the weights take its rows."""

from .sm90 import HopperSparseTemplate
from .sm100 import BlackwellSparseTemplate

SPARSE_TEMPLATES = (HopperSparseTemplate(), BlackwellSparseTemplate())
