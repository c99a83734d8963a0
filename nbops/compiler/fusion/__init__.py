"""Operator fusion: gathering primitives into groups, and describing each group as one kernel."""
