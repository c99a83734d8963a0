"""Rewrites of programs. A pass takes a program and returns a new one."""

from nbops.passes.decomposition import decompose
from nbops.passes.resunit_fusion import fuse_resunit

__all__ = ["decompose", "fuse_resunit"]
