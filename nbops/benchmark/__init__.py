"""The benchmark harness behind ``nbops bench``. Its timer and table are public.

A suite (``suites/``) yields cases (``cases``), which ``runner`` turns into ``results``, for
``report``, ``plot`` and ``compare``. ``pages`` and ``gpu_check/`` run several suites together.
"""

from nbops.benchmark.timing import measure, table

__all__ = ["measure", "table"]
