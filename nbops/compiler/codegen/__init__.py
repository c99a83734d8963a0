"""From a kernel's description to Numba source, and the vector types that source uses."""
