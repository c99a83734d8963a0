"""Checks of memory accesses: bounds, alignment, and data races by vector clocks."""
