"""Emitting LLVM IR from Numba code, for the CPU and the GPU.

``instructions`` and ``vectors`` emit IR. ``primitives`` makes a function that does so callable from
Numba code, and ``cpu`` sets that up for the CPU, as ``kernels.isa`` does for the GPU. ``host``
describes this processor, and ``micro_kernel`` is the inner loop of every matmul on it.
"""
