"""Emitting LLVM IR from Numba code, for the CPU and the GPU.

``scalars``, ``instructions`` and ``vectors`` are the building blocks. ``primitives`` makes a
function that uses them callable from Numba: ``cpu`` sets that up, and ``kernels.isa`` on the GPU.
``host`` describes this processor, and ``micro_kernel`` is the inner loop of its matmuls.
"""
