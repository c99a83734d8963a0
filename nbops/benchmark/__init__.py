"""The suites behind ``nbops bench`` and ``make gpu-check``; their timer and table are public."""

from nbops.benchmark.timing import measure, table

__all__ = ["measure", "table"]
