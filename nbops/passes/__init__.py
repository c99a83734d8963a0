"""Rewrites of programs. A pass takes a program and returns a new one."""

from nbops.passes.decomposition import decompose

__all__ = ["decompose"]
