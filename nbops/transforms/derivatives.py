"""Forward mode, Jacobians and Hessians, all from the one VJP rule that each op has."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from nbops import ops
from nbops.autodiff.functional import (
    Argnums,
    Linearization,
    as_direction,
    by_argnums,
    grad,
    linearize,
)
from nbops.autodiff.rules import Function, spread
from nbops.autodiff.tensor import Tensor
from nbops.ir import Program, Value, dims
from nbops.ir.dims import Dim
from nbops.transforms.batching import run_batched, trace_example
from nbops.transforms.batching_rules import Examples

_MOST_ELEMENTS = 1 << 24  # in any one array of a Jacobian's backward pass, if its rows can be fewer


def _push_forward(run: Linearization, tangents: Sequence[Tensor]) -> list[Tensor]:
    """The pullback is linear in its cotangents, so its own pullback is the Jacobian."""
    moves = tuple(map(run.depends, run.results))
    zeros = [ops.zeros_like(y) for y in run.results]

    def pull_back(*cotangents: Tensor) -> list[Tensor]:
        return run.pull_back(spread(cotangents, moves), keep=False)

    at = tuple(zero for zero, is_moved in zip(zeros, moves, strict=True) if is_moved)
    pushed = linearize(pull_back, at, {}, range(len(at))).pull_back(tangents, keep=False)
    return [z if dy is None else dy for z, dy in zip(zeros, spread(pushed, moves), strict=True)]


def _require_tuples(primals: Any, tangents: Any) -> None:
    for name, given in (("primals", primals), ("tangents", tangents)):
        if not isinstance(given, tuple | list):
            raise TypeError(
                f"{name} must be a tuple with an entry for each argument, such as (x,); "
                f"got {type(given).__name__}"
            )


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """``f(*primals)``, and its derivative in the direction of ``tangents``, which nest alike.

    With ``has_aux``, ``f`` returns ``(result, aux)``, and ``aux`` is a third result.
    """
    _require_tuples(primals, tangents)
    run = linearize(f, tuple(primals), {}, range(len(primals)), has_aux)
    given, names = run.in_tree.leaves_of(tangents, "tangents"), run.in_tree.paths("tangents")
    directions = [
        as_direction(tangent, x, x.device, f"{name} should have the shape of its primal")
        for tangent, x, name in zip(given, run.sources, names, strict=True)
    ]
    pushed = run.export(_push_forward(run, directions), Tensor not in map(type, given))
    results = run.result(), run.out_tree.build(pushed)
    return (*results, run.auxiliary()) if has_aux else results


def hvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The Hessian of a scalar function at ``primals``, times ``tangents``.

    It nests as the argument does. For several arguments it is a tuple.
    """
    _require_tuples(primals, tangents)
    argnums = 0 if len(primals) == 1 else tuple(range(len(primals)))
    return jvp(grad(f, argnums), primals, tangents)[1]


def _row_ranges(program: Program, count: Dim) -> list[tuple[Dim, Dim]]:
    """The first row and the number of rows of each batch."""
    values = [*program.inputs[:1], *(value for node in program.nodes for value in node.outputs)]
    sizes = [math.prod(value.shape) for value in values]
    if not dims.is_concrete(sizes) or not count:
        return [(0, count)]
    step = max(_MOST_ELEMENTS // max(sizes), 1)
    return [(first, min(step, count - first)) for first in range(0, count, step)]


def _jacobian_blocks(run: Linearization, index: int) -> list[Tensor]:
    """The derivative of one result by each input: its pullback, on the rows of an identity."""
    y = run.results[index]

    def pull_back(cotangent: Tensor) -> list[Tensor]:
        return run.pull_back([cotangent if x is y else None for x in run.results], keep=True)

    if not y.shape:
        return pull_back(ops.ones_like(y))
    program, captured = trace_example(pull_back, [Value(y.shape, y.dtype, y._device)])
    elements = ops.arange(y.size, device=y._device)
    batches = []
    for first, rows in _row_ranges(program, y.size):
        basis = ops.arange(rows, device=y._device)[:, None] + first == elements
        seeds = Examples(basis.astype(y.dtype).reshape(rows, *y.shape), True)
        batches.append([dx.stacked(rows) for dx in run_batched(program, [seeds, *captured])])
    return [
        ops.concatenate(parts).reshape(y.shape + x.shape).copy()
        for parts, x in zip(zip(*batches, strict=True), run.sources, strict=True)
    ]


def jacobian(f: Function, argnums: Argnums = 0) -> Function:
    """The Jacobian, of shape ``result.shape + argument.shape``. Nests go result first."""

    @functools.wraps(f, updated=())
    def matrix(*args: Any, **kwargs: Any) -> Any:
        run = linearize(f, args, kwargs, argnums)
        blocks = [run.export(_jacobian_blocks(run, index)) for index in range(len(run.results))]
        run.level.finished = True
        return run.out_tree.build(by_argnums(run, leaves, argnums) for leaves in blocks)

    return matrix


def hessian(f: Function, argnums: Argnums = 0) -> Function:
    """The Hessian: the second derivatives, as the Jacobian of the Jacobian."""
    return jacobian(jacobian(f, argnums), argnums)
