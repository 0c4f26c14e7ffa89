"""The `cuda.jit` kernels. Each takes a job, and is compiled for its types and fixed numbers."""
