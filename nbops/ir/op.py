"""Ops, the registry of them, and nodes: their uses in programs."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbops import flags
from nbops.dtypes import BOOL
from nbops.ir.values import Spec, Value

Attrs = Mapping[str, Any]


class Kind(enum.Enum):
    """What a compiler may assume about an op."""

    ELEMENTWISE = "elementwise"  # operands broadcast; each element depends on those at its index
    REDUCTION = "reduction"  # folds the axes in its ``axis`` attribute
    LAYOUT = "layout"  # moves elements and computes nothing; may return a view
    OPAQUE = "opaque"


@dataclass(eq=False, slots=True, repr=False)
class Op:
    """An operation. Arrays go in by position; attributes are static, hashable keywords."""

    name: str
    #: ``infer(*specs, **attrs)`` gives the result's Spec. It runs only while tracing.
    infer: Callable[..., Any]
    #: ``forward(device, *arrays, **attrs)`` gives the result, and changes no input.
    forward: Callable[..., Any]
    #: ``forward`` on the cpu device, without that argument.
    on_cpu: Callable[..., Any]
    kind: Kind = Kind.OPAQUE
    #: ``decomposition(*tensors, **attrs)`` gives the same result from other ops.
    decomposition: Callable[..., Any] | None = None
    #: Whether all of the above give a tuple of results.
    multiple: bool = False
    #: Whether the results can depend on the operands' gradients at all.
    differentiable: bool = True
    #: The operands from this position on are cast to one dtype before the op sees them.
    promote_from: int | None = None
    #: Whether that dtype must be a float.
    floating: bool = False
    builtin: bool = True
    #: For ``<name>_grad``, the op ``<name>``.
    gradient_of: "Op | None" = None
    #: The op's gradient rule, an ``autodiff.rules.Rule``. See ``autodiff.traits``.
    rule: Any = None
    #: Attributes that a printed program leaves out.
    hidden: tuple[str, ...] = ()
    #: Whether ``forward`` does nothing but run the decomposition of a user's op.
    runs_decomposition: bool = False

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @property
    def is_primitive(self) -> bool:
        return self.builtin and self.decomposition is None

    def result_specs(self, operands: Sequence[Any], attrs: Attrs) -> tuple[Spec, ...]:
        """The shape rule's answer, always as a tuple, with the op named in its errors."""
        try:
            inferred = self.infer(*operands, **attrs)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from error
        if isinstance(self.on_cpu, np.ufunc) and operands[0].dtype == BOOL:
            # Where NumPy has no loop for booleans, it takes int8 or refuses.
            *_, dtype = self.on_cpu.resolve_dtypes((*[BOOL] * len(operands), None))
            inferred = Spec.unchecked(inferred.shape, dtype)
        return tuple(inferred) if self.multiple else (inferred,)


class Node(NamedTuple):
    """One use of an op in a program."""

    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: Attrs

    @property
    def name(self) -> str:
        return self.op.name


REGISTRY: dict[str, Op] = {}

# Passes find these ops by name. The list must not grow: a user's op may have any other name, that
# of a later built-in op too, so code that matches such a name also checks ``builtin``.
_RESERVED = """
    abs add arange argmax argmin avg_pool2d avg_unpool2d batch_norm batch_norm_scale bitwise_and
    bitwise_or bitwise_xor broadcast_to cast clip concatenate conv2d conv2d_dgrad conv2d_wgrad
    cos cross_entropy cumprod cumsum divide dropout elementwise_pow elu embedding equal erf exp
    expm1 floor floor_divide full gather gelu greater greater_equal group_norm hardswish
    identity index_add invert layer_norm leaky_relu less less_equal linear log log1p log_softmax
    logsumexp matmul max max_pick2d max_pool2d max_unpool2d maximum mean min minimum mse_loss
    multiply negative norm not_equal pad pow prod recurrence relu remainder reshape rms_norm
    rsqrt running_statistics scatter_add sigmoid sign silu sin slice softmax softplus split sqrt
    stack stop_gradient subtract sum sum_to take_along_axis tanh to_device transpose uniform
    unslice var where
"""


def is_reserved(name: str) -> bool:
    return name in _RESERVED.split()


def register(op: Op) -> Op:
    """Add an op. A user's op may be defined again, as a notebook does; ours may not."""
    if op.builtin:
        clashes = REGISTRY.setdefault(op.name, op).builtin and REGISTRY[op.name] is not op
    elif not (clashes := is_reserved(op.name)):
        REGISTRY[op.name] = op
    if clashes:
        raise ValueError(f"{op.name!r} is the name of a built-in op")
    return op


def find(name: str) -> Op:
    """The op called ``name``, with or without Paddle's ``pd_op.`` prefix."""
    bare = name.removeprefix("pd_op.")
    if bare not in REGISTRY and bare not in flags.known_ops():  # which loads the rest of them
        raise ValueError(f"there is no op {name!r}{flags.did_you_mean(bare, REGISTRY)}")
    return REGISTRY[bare]
