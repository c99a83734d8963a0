"""The ``cpu`` device's kernels: on NumPy's BLAS, or ``native`` ones that ``host`` launches."""
