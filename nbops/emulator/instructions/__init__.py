"""The PTX instructions, by family. Importing them fills `decoder.INSTRUCTIONS`."""

# ruff: noqa: F401
from nbops.emulator.instructions import (
    async_copy,
    atomic,
    calls,
    cluster,
    control,
    load_store,
    marks,
    matrix,
    mbarrier,
    recursion,
    tma,
    warp,
    warpgroup,
)
from nbops.emulator.instructions.scalar import arithmetic, bits, compare, convert, move
