"""What only users' tiles need: a few instructions, and marks that are settled once PTX exists."""

import itertools
import re

from llvmlite import ir

from nbops.kernels.isa.hopper import declare_hopper_features
from nbops.kernels.isa.lowering import asm
from nbops.kernels.isa.memory import shared_memory
from nbops.llvm.instructions import Builder
from nbops.llvm.scalars import LONG, SINGLE, WORD

_ALIGNMENT = 1024  # of the widest swizzle's pattern
_RESERVATION = re.compile(r"nbops_reserved_\d+_(\d+)")
_reservations = itertools.count()


def approximately(name: str, builder: Builder, *operands: ir.Value) -> ir.Value:
    """Within two ulps. The exact forms call a subroutine, beside which wgmma is serialised."""
    form = {"exp2": "ex2.approx.ftz", "sqrt": "sqrt.approx", "divide": "div.full"}[name]
    places = ", ".join(f"${i}" for i in range(len(operands) + 1))
    return asm(builder, f"{form}.f32 {places};", operands, [SINGLE], pure=True)[0]


def extreme(builder: Builder, name: str, a: ir.Value, b: ir.Value) -> ir.Value:
    """The ``"max"`` or ``"min"``, in which NaN wins."""
    return asm(builder, f"{name}.NaN.f32 $0, $1, $2;", [a, b], [SINGLE], pure=True)[0]


def checked(builder: Builder, value: ir.Value, holds: ir.Value, reason: str) -> ir.Value:
    """``value``, or a trap. It passes for pure, so that the compiler takes it out of loops."""
    move = f"mov.b{64 if value.type == LONG else 32} $0, $1;"
    text = f"{{ .reg .pred p; setp.eq.b32 p, $2, 0; @p trap; /* refused: {reason} */ {move} }}"
    return asm(builder, text, [value, builder.zext(holds, WORD)], [value.type], pure=True)[0]


def reserved_shared(builder: Builder, size: int) -> ir.Value:
    """The address of dynamic shared memory that belongs to this place in the source alone."""
    text = f"mov.u32 $0, nbops_reserved_{next(_reservations)}_{size};"
    return builder.add(shared_memory(builder), asm(builder, text, results=[WORD], pure=True)[0])


def settled(ptx: str, threads: int) -> tuple[str, int]:
    """The PTX with its marks replaced, and the bytes of shared memory that it reserves."""
    sizes = {found[0]: int(found[1]) for found in _RESERVATION.finditer(ptx)}
    offsets, end = {}, 0
    for name in sorted(sizes, key=lambda name: sizes[name] % _ALIGNMENT != 0):
        alignment = min(sizes[name] & -sizes[name], _ALIGNMENT)
        offsets[name] = -(-end // alignment) * alignment
        end = offsets[name] + sizes[name]
    ptx = _RESERVATION.sub(lambda found: str(offsets[found[0]]), ptx)
    if "wgmma." in ptx:  # which reads shared memory by another path than cp.async wrote it
        ptx = re.sub(r"cp\.async\.wait_group \d+;", r"\g<0> fence.proxy.async.shared::cta;", ptx)
        ptx = re.sub(r"\.target sm_90\b", ".target sm_90a", ptx)
    if ".maxntid" not in ptx:
        ptx = re.sub(r"\.entry[^)]*\)", rf"\g<0>\n.maxntid {threads}, 1, 1", ptx, count=1)
    return declare_hopper_features(ptx, cluster=1), end
