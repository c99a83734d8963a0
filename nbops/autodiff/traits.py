"""The custom-VJP trait table: how the tape differentiates each op.

A composite op is one with a decomposition into other ops. If it also has a gradient rule, it has
the custom-VJP trait: the tape records it whole and calls that rule. If not, the tape records the
ops of its decomposition. Rules are written beside their ops, and kept in ``Op.rule``.
"""

import enum
from typing import Any

from nbops import flags
from nbops.autodiff.state import MODE
from nbops.errors import NbopsError
from nbops.ir.op import Op, find


class GradientError(NbopsError, RuntimeError):
    """A gradient cannot be computed, or would be wrong."""


class Trait(enum.Enum):
    """Where an op's gradient comes from."""

    PRIMITIVE_VJP = enum.auto()
    CUSTOM_VJP = enum.auto()
    DECOMPOSITION = enum.auto()
    NO_GRADIENT = enum.auto()


#: By the kind of op, and whether it has a rule. A "foreign" op is a user's, with no decomposition.
TABLE = {
    ("primitive", True): Trait.PRIMITIVE_VJP,  # multiply, conv2d
    ("primitive", False): Trait.NO_GRADIENT,  # the fused ResNet ops
    ("composite", True): Trait.CUSTOM_VJP,  # softmax, batch_norm, anything from custom_vjp
    ("composite", False): Trait.DECOMPOSITION,  # log_softmax, the <name>_grad ops
    ("foreign", True): Trait.CUSTOM_VJP,  # define_op with a vjp or a grad_kernel
    ("foreign", False): Trait.NO_GRADIENT,
}


def trait_of(op: Op) -> Trait:
    """Look an op up in the table."""
    kind = "composite" if op.decomposition else "primitive" if op.builtin else "foreign"
    return TABLE[kind, op.rule is not None]


def is_decomposed(op: Op) -> bool:
    """Whether the tape records the ops of the decomposition in this op's place.

    A trace keeps whole the ops that the prim blacklists name.
    """
    if trait_of(op) is not Trait.DECOMPOSITION:
        return False
    blacklist = "prim_backward_blacklist" if op.gradient_of else "prim_forward_blacklist"
    return MODE.get().tracer is None or op.name not in flags.blacklist(blacklist)


def rule_of(op: Op) -> Any:
    """The ``Rule`` for an op that the tape records whole. Raises if it has no gradient."""
    trait = trait_of(op)
    if trait is Trait.DECOMPOSITION:
        return MODE.get().tracer.rule_from_decomposition(op)
    if trait is not Trait.NO_GRADIENT:
        return op.rule
    if op.gradient_of is not None:
        raise GradientError(
            f"{op.gradient_of.name} has only a grad_kernel, which cannot be differentiated again; "
            "give define_op a vjp or a decomposition for higher orders and for jvp"
        )
    raise GradientError(
        f"{op.name} has no gradient rule; give it one with defvjp, or with define_op's vjp, "
        "grad_kernel or decomposition"
    )


def has_custom_vjp(op: Any) -> bool:
    """Whether an op is more than a primitive and has a gradient rule of its own.

    Takes a name, a function of ``nbops.ops``, a user's op or a program's node.
    """
    op = getattr(op, "op", op)
    if not isinstance(op, Op):
        name = op if isinstance(op, str) else getattr(op, "__name__", None)
        if name is None or not getattr(op, "__module__", "nbops.ops").startswith("nbops.ops"):
            raise TypeError(f"expected an op, its name or a program's node, got {op!r}")
        op = find(name)
    return trait_of(op) is Trait.CUSTOM_VJP
