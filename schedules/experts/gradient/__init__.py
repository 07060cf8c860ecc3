"""The gradient of a grouped GEMM's weights."""
