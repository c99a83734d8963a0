"""Giving back the memory that nbops keeps for later calls."""

import sys

from nbops.runtime.cpu import host_memory, scheduler
from nbops.runtime.devices import has_gpu


def free_memory() -> None:
    """Free the pooled blocks that no array uses, on the host and on the current GPU.

    The calling thread's scratch memory goes too. Later calls allocate it again.
    """
    host_memory.release()
    scheduler.release_scratch()
    if (cupy := sys.modules.get("cupy")) and has_gpu():
        cupy.get_default_memory_pool().free_all_blocks()
