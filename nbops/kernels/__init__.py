"""Kernels: functions on arrays."""
