"""The `cuda.jit` kernels. Each is compiled for the types and fixed numbers of its params."""
