"""The parts that the kernels for repacked weights share. The weights are the MMA's A, so the sums are transposed."""
