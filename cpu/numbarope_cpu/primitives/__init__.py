"""The only code in this backend that writes LLVM IR or reaches into Numba.

Kernels see vectors with ordinary operators, and `Rows` that load and store them.
"""

ENTRY = "entry"
"""The one function that an object file exports."""
