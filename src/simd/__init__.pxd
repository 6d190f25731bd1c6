# The SIMD abstraction layer: the only CPU-specific code. It contains no algorithms.
# Cimports no other directory.
