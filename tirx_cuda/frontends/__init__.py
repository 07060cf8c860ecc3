"""The ways in: `tvm.build`, `compile` and `matmul`."""
