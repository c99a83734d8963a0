"""The base of every struct that can be launched."""

from typing import Any

from nbops.kernels import isa


class Kernel(isa.Struct):
    """A GPU kernel, with ``blocks``, ``threads``, ``shared_bytes`` and a device method ``run``."""

    arch_suffix = ""  # "a" for instructions that only this architecture has
    cluster = 1  # blocks that run together and share their memories

    @property
    def launch_bounds(self: Any) -> tuple[int, ...]:
        return (self.threads,)
