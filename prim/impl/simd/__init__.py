"""The SIMD implementations. The modules here plan; `rows` and `kernels` load only to compile."""
