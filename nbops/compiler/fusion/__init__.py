"""Gathering primitives into groups, and describing each group as one kernel."""
