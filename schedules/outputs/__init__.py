"""GEMMs whose epilogue feeds the next layer: several outputs, reductions of rows, and quantized outputs."""
