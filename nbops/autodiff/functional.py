"""Taking derivatives: ``grad``, ``vjp`` and ``Tensor.backward``."""

import functools
import operator
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbops.autodiff import ownership
from nbops.autodiff.dispatch import as_tensor
from nbops.autodiff.rules import Function, spread
from nbops.autodiff.state import EAGER, MODE, USER, Level, in_mode, tick
from nbops.autodiff.tape import BackwardPass, GradInput, Leaf, Mask, Record
from nbops.autodiff.tensor import Tensor, api
from nbops.autodiff.traits import GradientError
from nbops.dtypes import is_float
from nbops.ir import Op, TraceError, dims, trees
from nbops.ir.execution import unscalar
from nbops.ir.values import describe, is_dynamic
from nbops.runtime.devices import Device

Argnums = int | Sequence[int]

_grad_lock = threading.RLock()


def backpropagate(
    level: Level, seeds: Sequence[tuple[Record, Tensor]], *, followed: bool, keep: bool
) -> dict[Record, Tensor]:
    """Run a ``BackwardPass``, with Tensors going in and coming out."""
    walk = BackwardPass(level, followed, keep)
    if followed:
        return {source: g._alias() for source, g in walk.run(seeds).items()}
    arrived = walk.run([(record, g._data) for record, g in seeds])
    return {source: Tensor(unscalar(g), source.device) for source, g in arrived.items()}


def _as_input(argument: Tensor, level: frozenset[Level]) -> Tensor:
    """Mark an argument on the tape as an input of a level, which is given as a set of one."""
    outer, tracer = argument._levels(), MODE.get().tracer
    data = argument._data if tracer is None else tracer.lift(argument)
    levels, parents = (outer | level, (argument._record,)) if outer else (level, ())
    return Tensor(data, argument._device, GradInput(levels, parents, data, argument._device))


def as_direction(given: Any, like: Any, device: Device, reason: str) -> Tensor:
    """The caller's cotangent or tangent, checked against the array that it belongs to."""
    direction = as_tensor(given, device)
    dims.unify_shapes(direction.shape, like.shape, reason)
    if direction.dtype != like.dtype:
        direction = direction.astype(like.dtype)
    return direction if direction._device is device else direction.to(device)


def _as_cotangent(given: Any, result: Tensor, name: str) -> Tensor:
    reason = f"{name} should have the shape of the result"
    return as_direction(given, result, result._device, reason)


def is_number_or_array(leaf: Any) -> bool:
    return is_dynamic(leaf) or isinstance(leaf, int)


def gives_arrays(arguments: Sequence[Any], results: Sequence[Tensor]) -> bool:
    """An outermost transform that was given arrays returns arrays."""
    return (
        Tensor not in map(type, arguments)
        and MODE.get().tracer is None
        and not any(result._levels() for result in results)
    )


class Linearization:
    """The forward pass of one ``grad`` or ``vjp``: ``function(*args)``, run at a new level.

    ``function`` returns a pair: the result to differentiate, and anything else.
    """

    def __init__(self, function: Function, args: tuple[Any, ...], names: Sequence[int]) -> None:
        leaves, self.in_tree = trees.flatten(args, lambda leaf: leaf is not None)
        self.level = Level(tick())
        alone = frozenset([self.level])
        inputs = [self._checked(leaf, position, names) for position, leaf in enumerate(leaves)]
        inputs = [_as_input(argument, alone) for argument in inputs]
        self.sources = [argument._record for argument in inputs]
        try:
            result, self.aux = function(*self.in_tree.build(inputs))
        finally:
            self.level.open = False
        results, self.out_tree = trees.flatten(result, is_number_or_array)
        self.results = [as_tensor(leaf)._alias() for leaf in results]
        self.gives_arrays = gives_arrays(leaves, self.results)

    def _checked(self, leaf: Any, position: int, names: Sequence[int]) -> Tensor:
        argument = as_tensor(leaf) if is_number_or_array(leaf) else None
        if argument is not None and is_float(argument.dtype):
            return argument
        index, _, rest = self.in_tree.paths()[position][1:].partition("]")
        found = type(leaf).__name__ if argument is None else describe(argument)
        raise TypeError(
            f"gradients need floating-point inputs, but argument {names[int(index)]}{rest} "
            f"is {found}; convert it, or leave it out of argnums"
        )

    def pull_back(self, cotangents: Sequence[Tensor | None], keep: bool) -> list[Tensor]:
        """The gradient of each input leaf. A cotangent of None is zero."""
        pairs = [
            (result, cotangent)
            for result, cotangent in zip(self.results, cotangents, strict=True)
            if cotangent is not None and self.depends(result)
        ]
        followed = MODE.get().tracer is not None or any(
            y._levels() or g._levels() for y, g in pairs
        )
        seeds = [(result._record, cotangent) for result, cotangent in pairs]
        try:
            arrived = backpropagate(self.level, seeds, followed=followed, keep=keep)
        finally:
            self.level.finished = not keep
        return [
            arrived[source]
            if source in arrived
            else api.zeros(source.shape, source.dtype, device=source.device)
            for source in self.sources
        ]

    def depends(self, result: Tensor) -> bool:
        return result._record is not None and self.level in result._record.levels

    def export(self, leaves: list[Tensor], as_arrays: bool = True) -> list[Any]:
        """Tensors as the caller should get them. Empties ``leaves``, to free each once copied."""
        as_arrays = as_arrays and self.gives_arrays and MODE.get().tracer is None
        exported = []
        leaves.reverse()
        while leaves:
            leaf = leaves.pop()
            if leaf._levels():
                exported.append(leaf)
            elif as_arrays:
                exported.append(ownership.copy(leaf._data))
            else:
                exported.append(Tensor(leaf._data, leaf._device) if self.depends(leaf) else leaf)
        return exported

    def result(self) -> Any:
        return self.out_tree.build(self.export(list(self.results)))

    def auxiliary(self) -> Any:
        leaves, tree = trees.flatten(self.aux, lambda leaf: type(leaf) is Tensor)
        return tree.build(self.export(leaves))


def linearize(
    f: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    argnums: Argnums,
    has_aux: bool = False,
) -> Linearization:
    """Run ``f`` on the tape, to differentiate it with respect to the arguments in ``argnums``."""
    positions = chosen_positions(argnums, len(args))

    def of_chosen(*chosen: Any) -> tuple[Any, Any]:
        merged = list(args)
        for position, argument in zip(positions, chosen, strict=True):
            merged[position] = argument
        result = f(*merged, **kwargs)
        if not has_aux:
            return result, None
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("with has_aux=True the function must return a pair (result, aux)")
        return result[0], result[1]

    return Linearization(of_chosen, tuple(args[position] for position in positions), positions)


def chosen_positions(argnums: Argnums, count: int) -> list[int]:
    asked = list(map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums]))
    if not all(-count <= position < count for position in asked):
        raise TypeError(f"argnums is {argnums}, but there are {count} positional arguments")
    positions = [position % count for position in asked]
    if len(set(positions)) != len(positions):
        raise ValueError(f"argnums names an argument twice: {argnums}")
    return positions


def by_argnums(run: Linearization, leaves: list[Any], argnums: Argnums) -> Any:
    gradients = run.in_tree.build(leaves)
    return gradients if isinstance(argnums, Sequence) else gradients[0]


def _gradient(run: Linearization, argnums: Argnums) -> Any:
    if run.out_tree is not trees.LEAF:
        found = type(run.out_tree.build(run.results)).__name__
        raise TypeError(f"grad needs a scalar result, got {found}; for extras, use has_aux=True")
    (result,) = run.results
    if any(size != 1 for size in result.shape) or not is_float(result.dtype):
        raise TypeError(
            f"grad needs a floating-point scalar result, got {describe(result)}; "
            "sum it, or use vjp or jacobian"
        )
    seed = as_tensor(np.ones(result.shape, result.dtype), result._device)
    return by_argnums(run, run.export(run.pull_back([seed], keep=False)), argnums)


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a scalar function with respect to the arguments in ``argnums``.

    Arguments may be nested lists, tuples and dicts. With ``has_aux``, ``f`` returns
    ``(result, aux)`` and the new function returns ``(gradient, aux)``.
    """

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        run = linearize(f, args, kwargs, argnums, has_aux)
        gradients = _gradient(run, argnums)
        return (gradients, run.auxiliary()) if has_aux else gradients

    return gradient


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like ``grad``, returning ``(result, gradient)``, or ``((result, aux), gradient)``."""

    @functools.wraps(f, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        run = linearize(f, args, kwargs, argnums, has_aux)
        gradients = _gradient(run, argnums)
        return ((run.result(), run.auxiliary()) if has_aux else run.result()), gradients

    return value_and_gradient


def vjp(f: Function, *args: Any) -> tuple[Any, Function]:
    """``f(*args)`` and its pullback, which maps the result's cotangent to one for each argument.

    The pullback may be called many times, and holds the tape for as long as it lives.
    """
    run = linearize(f, args, {}, range(len(args)))

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        given = run.out_tree.leaves_of(cotangent, "the cotangent")
        seeds = [
            None if g is None or not is_float(y.dtype) else _as_cotangent(g, y, "the cotangent")
            for g, y in zip(given, run.results, strict=True)
        ]
        gradients = run.pull_back(seeds, keep=True)
        return run.in_tree.build(run.export(gradients, Tensor not in map(type, given)))

    return run.result(), pullback


def decomposition_vjp(op: Op, g: Any, y: Any, /, *inputs: Any, wanted: Mask, **attrs: Any) -> Any:
    """A gradient rule for any composite: run its decomposition again, on the tape."""
    assert op.decomposition is not None
    positions = [position for position, is_wanted in enumerate(wanted) if is_wanted]
    run = linearize(functools.partial(op.decomposition, **attrs), inputs, {}, positions)
    return spread(run.export(run.pull_back(g if op.multiple else [g], keep=False)), wanted)


def backward(root: Tensor, given: Any, create_graph: bool, keep: bool) -> None:
    """``Tensor.backward``. No ``.grad`` changes unless the whole pass succeeds."""
    if MODE.get().tracer is not None:
        raise TraceError.at_user_line("backward() cannot be traced; use nbops.grad")
    if root._record is None or USER not in root._record.levels:
        raise GradientError("this Tensor depends on none that was made with requires_grad=True")
    if given is not None:
        seed = _as_cotangent(given, root, "grad")
    elif root.size == 1:
        seed = Tensor(root._device.asarray(np.ones(root.shape, root.dtype)), root._device)
    else:
        raise ValueError(f"backward() on shape {root.shape} needs grad, an array of that shape")

    with in_mode(EAGER):
        arrived = backpropagate(USER, [(root._record, seed)], followed=create_graph, keep=keep)
        with _grad_lock:
            for leaf, gradient in arrived.items():
                assert isinstance(leaf, Leaf)
                if leaf.grad is not None:
                    gradient = gradient + (leaf.grad if create_graph else leaf.grad.detach())
                leaf.grad = gradient
