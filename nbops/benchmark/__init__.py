"""The suites behind ``nbops bench`` and ``make gpu-check``, and their reports."""
