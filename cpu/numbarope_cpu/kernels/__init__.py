"""The `@njit` kernels. A step that takes a variant is compiled for it, with its options fixed."""
