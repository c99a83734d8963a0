"""``vmap``: trace a function on one example, then run its ops on the whole batch."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from nbops import ops
from nbops.autodiff import foreign, ownership, tracing
from nbops.autodiff.dispatch import apply, as_tensor, operand
from nbops.autodiff.functional import gives_arrays, is_number_or_array
from nbops.autodiff.rules import Function, Operands, Rule, run_decomposition, spread, untraced
from nbops.autodiff.tape import Mask
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import is_float
from nbops.ir import Node, Op, Program, Spec, TraceError, Value, dims, trees
from nbops.ir.dims import Dim
from nbops.ir.op import Attrs
from nbops.ir.values import describe
from nbops.runtime.devices import CPU
from nbops.transforms.batching_rules import Examples, batch_size, moved, rule_for


def run_batched(program: Program, inputs: Sequence[Examples]) -> list[Examples]:
    """Run the program of one example. What does not depend on the batch is computed once."""
    batched = {value for value, x in zip(program.inputs, inputs, strict=True) if x.is_batched}

    def run(node: Node, tensors: list[Tensor], attrs: Attrs) -> list[Tensor] | None:
        if batched.isdisjoint(node.inputs):
            return None
        operands = [Examples(x, at in batched) for x, at in zip(tensors, node.inputs, strict=True)]
        results = _apply(node.op, operands, attrs)
        batched.update(at for y, at in zip(results, node.outputs, strict=True) if y.is_batched)
        return [y.tensor for y in results]

    results = tracing.evaluate(program, [x.tensor for x in inputs], {}, run)
    return [Examples(y, at in batched) for y, at in zip(results, program.outputs, strict=True)]


def trace_example(function: Function, likes: Sequence[Value]) -> tuple[Program, list[Examples]]:
    """The program of a function that returns a flat list, and the inputs that it captures."""
    tracer, outputs, _ = tracing.record(function, likes)
    program, captured = tracer.finish_nested(outputs)
    return program, [Examples(tensor, False) for tensor in captured]


def _call(function: Function, operands: Sequence[Examples]) -> list[Examples]:
    program, captured = trace_example(function, [x.value() for x in operands])
    return run_batched(program, [*operands, *captured])


def _apply(op: Op, operands: Sequence[Examples], attrs: Attrs) -> list[Examples]:
    if rule := rule_for(op):
        results = rule(op, *operands, **attrs)
    elif op.builtin and op.decomposition:
        return _call(functools.partial(op.decomposition, **attrs), operands)
    else:
        mapped = MappedOp(op, tuple(x.is_batched for x in operands)).op
        results = apply(mapped, [x.tensor for x in operands], attrs)
    return [Examples(y, True) for y in foreign.as_list(results)]


class MappedOp:
    """A user's op on a batch, as one op with the same name and traits, so that its rule is kept.

    Functions of Tensors are batched. Code on arrays, such as a kernel, runs once for each example.
    """

    def __init__(self, single: Op, batched: Mask) -> None:
        self.single, self.batched = single, batched
        forward = untraced(functools.partial(run_decomposition, self._forward, False))
        self.op = Op(
            single.name,
            self._infer,
            forward,
            functools.partial(forward, CPU),
            decomposition=self._decompose if single.decomposition else None,
            multiple=True,
            differentiable=single.differentiable,
            builtin=False,
            runs_decomposition=single.runs_decomposition,
            gradient_of=single.gradient_of,
            hidden=single.hidden,
        )
        if single.rule is not None:
            self.op.rule = Rule(self.op, self._vjp, single.rule.declared_reads, inline=True)

    def _examples(self, tensors: Sequence[Any]) -> list[Examples]:
        return list(map(Examples, tensors, self.batched))

    def _infer(self, /, *inputs: Value, **attrs: Any) -> list[Spec]:
        operands = self._examples([Tensor(x, x.device) for x in inputs])
        specs = self.single.result_specs([x.value() for x in operands], attrs)
        return [Spec.unchecked((batch_size(operands), *y.shape), y.dtype) for y in specs]

    def _forward(self, /, *tensors: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
        if self.single.runs_decomposition:
            return self._decompose(*tensors, **attrs)
        return self._loop(lambda *example: apply(self.single, example, attrs), tensors, attrs)

    def _decompose(self, /, *tensors: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
        assert self.single.decomposition is not None
        function = functools.partial(self.single.decomposition, **attrs)
        operands = self._examples(tensors)
        try:
            results = _call(function, operands)
        except TraceError:  # it looks at its values, or leaves nbops
            return self._loop(function, tensors, attrs)
        return tuple(y.stacked(batch_size(operands)) for y in results)

    def _loop(self, function: Function, tensors: Sequence[Tensor], attrs: Attrs) -> Any:
        operands = self._examples(tensors)
        rows = [
            foreign.as_list(
                function(*[x.tensor[i] if x.is_batched else x.tensor for x in operands])
            )
            for i in range(batch_size(operands))
        ]
        if rows:
            return tuple(map(ops.stack, zip(*rows, strict=True)))
        specs = self._infer(*map(tracing.input_value, tensors), **attrs)
        return tuple(ops.zeros(y.shape, y.dtype, device=tensors[0]._device) for y in specs)

    def _vjp(self, g: Any, y: Any, /, *inputs: Tensor, wanted: Mask, **attrs: Any) -> list[Any]:
        g, y = ([None if x is None else Examples(x, True) for x in group] for group in (g, y))
        rule = self.single.rule
        packed = rule.pack(Operands(g, y, self._examples(inputs), wanted, attrs))
        size = batch_size(packed[0])
        return spread([dx.stacked(size) for dx in _apply(rule.grad_op, *packed)], wanted)


def _axis_of_each(axes: Any, nest: Any, name: str) -> list[int | None]:
    """One axis for each leaf of a nest, from a nest of axes that may stop short of the leaves."""
    given, tree = trees.flatten(axes, lambda leaf: True)
    try:
        parts = tree.leaves_of(nest, "the arguments" if name == "in_axes" else "the result")
    except TypeError as error:
        raise ValueError(f"vmap: {name}={axes!r} does not fit: {error}") from None
    if any(
        type(axis) is bool or not (axis is None or hasattr(axis, "__index__")) for axis in given
    ):
        raise TypeError(f"vmap: {name} must be an int, None or a nest of them, got {axes!r}")
    return [
        None if axis is None else operator.index(axis)
        for axis, part in zip(given, parts, strict=True)
        for _ in trees.flatten(part, is_number_or_array)[0]
    ]


def _batch_first(leaf: Any, axis: int, name: str) -> Tensor:
    x = as_tensor(leaf)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"vmap: {name} is {describe(x)}, which has no axis {axis}; if every example shares "
            "it, pass it by position with None in in_axes"
        )
    return moved(x, axis % x.ndim, 0)


def _shared(leaf: Any) -> Any:
    """A table must be a Tensor for an example to index it. A mask must not, to keep its size."""
    is_table = getattr(leaf, "ndim", 0) and is_float(operand(leaf).dtype)
    return as_tensor(leaf) if is_table else leaf


def _common_size(mapped: dict[str, Tensor]) -> Dim:
    if not mapped:
        raise ValueError("vmap: in_axes must map at least one array")
    (first, x), *others = mapped.items()
    for name, other in others:
        reason = f"vmap: {first} has {x.shape[0]} examples, but {name} has {other.shape[0]}"
        dims.require(x.shape[0], "equals", other.shape[0], reason)
    return x.shape[0]


def _placed(y: Examples, axis: int | None, size: Dim, name: str) -> Tensor:
    if axis is None and y.is_batched:
        raise ValueError(f"vmap: out_axes is None for {name}, which depends on the example")
    if axis is None:
        return y.tensor.copy()
    ndim = len(y.shape) + 1
    if not -ndim <= axis < ndim:
        raise ValueError(f"vmap: out_axes is {axis} for {name}, which would have {ndim} axes")
    return moved(y.stacked(size), 0, axis % ndim).copy()


def vmap(f: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """Map ``f`` over an axis of its arguments, in ops on the whole batch.

    ``in_axes`` is an axis, None for what all examples share, or a nest of these that follows the
    positional arguments. Keyword arguments are mapped along axis 0. ``out_axes`` says where the
    results have that axis. ``f`` is traced at each call, so it cannot branch on an array's values.
    """

    @functools.wraps(f, updated=())
    def batched(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = trees.flatten((args, kwargs), is_number_or_array)
        axes = _axis_of_each(in_axes, args, "in_axes")
        axes += [0] * (len(leaves) - len(axes))
        names = [f"argument {path[4:].replace(']', '', 1)}" for path in tree.paths()]
        mapped = {
            name: _batch_first(leaf, axis, name)
            for leaf, axis, name in zip(leaves, axes, names, strict=True)
            if axis is not None
        }
        shared = [
            leaf if axis is not None else _shared(leaf)
            for leaf, axis in zip(leaves, axes, strict=True)
        ]
        size, out_trees = _common_size(mapped), []

        def on_one_example(*example: Tensor) -> list[Tensor]:
            given = dict(zip(mapped, example, strict=True))
            positional, keywords = tree.build(map(given.get, names, shared))
            results, out_tree = trees.flatten(f(*positional, **keywords), is_number_or_array)
            out_trees.append(out_tree)
            return list(map(as_tensor, results))

        examples = _call(on_one_example, [Examples(x, True) for x in mapped.values()])
        (out_tree,) = out_trees
        places = _axis_of_each(out_axes, out_tree.build([0] * len(examples)), "out_axes")
        results = [
            _placed(y, axis, size, f"result{path}")
            for y, axis, path in zip(examples, places, out_tree.paths(), strict=True)
        ]
        if gives_arrays(leaves, results):
            return out_tree.build(ownership.copy(y._data) for y in results)
        return out_tree.build(results)

    return batched
