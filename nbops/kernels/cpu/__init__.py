"""The ``cpu`` device's kernels."""
