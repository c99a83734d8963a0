"""The instruction families. Importing them fills `decoder.INSTRUCTIONS`."""

from nbops.emulator.instructions import (  # noqa: F401
    arithmetic,
    async_copy,
    atomic,
    bits,
    calls,
    compare,
    control,
    convert,
    load_store,
    matrix,
    mbarrier,
    move,
    tma,
    warp,
    warpgroup,
)
