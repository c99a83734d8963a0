"""The Numba source of the CPU kernels. It is imported only when the cache lacks their code."""
