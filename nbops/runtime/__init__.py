"""Devices, compilation, the code cache, timing and profiling."""
