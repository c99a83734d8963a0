"""The languages that ``nbops.kernel`` takes: numba.cuda, Triton and CUDA C++."""
