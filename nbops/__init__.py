"""Tensor-core GPU kernels in pure Python, and the small stack needed to trust them."""
