"""Code generation: Python source for fused kernels, and its lowering to LLVM on each device."""
