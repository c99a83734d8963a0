"""``to_static``: functions that are traced once for each signature."""

import functools
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from nbops import flags
from nbops.autodiff import tracing
from nbops.autodiff.state import MODE
from nbops.autodiff.tape import Mask
from nbops.autodiff.tensor import Tensor
from nbops.compiler.guards import Guards
from nbops.compiler.staging import LazyProgram, Pipeline, Staged
from nbops.dtypes import is_float
from nbops.ir import Program, Spec, Value, trees
from nbops.ir.execution import input_array
from nbops.ir.values import is_dynamic
from nbops.passes import decompose

Pass = Callable[[Program], Program]

_MOST_TRACES = 128  # kept for one function; the oldest goes first


class Trace(NamedTuple):
    """One signature's program. The captured Tensors are its last inputs."""

    staged: Staged
    captured: list[Tensor]
    assumptions: list[tracing.Assumption]


@functools.lru_cache(maxsize=1)
def _flag_values(generation: int) -> tuple[Any, ...]:
    return tuple(flags.get_flags().values())


class StaticFunction:
    """A function that runs as a traced program, with a cache of traces by signature.

    ``specs`` declare each positional argument's shapes, which may be symbolic; None is its own.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        pipeline: Pipeline,
        specs: Spec | Sequence[Any] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"expected a function, got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._pipeline = pipeline
        self._specs = [specs] if isinstance(specs, Spec) else specs
        self._traces: dict[Any, Trace] = {}
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if MODE.get().tracer is not None:
            return self._function(*args, **kwargs)
        leaves, trace = self._lookup(args, kwargs)
        program = trace.staged.program
        tensors, borrowed = [], {}
        for leaf, value, name in zip(leaves, program.inputs, program.signature.names, strict=False):
            if type(leaf) is not Tensor:
                array = input_array(leaf, value, name)
                borrowed[id(array)] = array
                leaf = Tensor(array, value.device)
            tensors.append(leaf if leaf._device is value.device else leaf.to(value.device))
        results = trace.staged(tensors + trace.captured, borrowed)
        assert program.out_tree is not None
        return program.out_tree.build(results)

    def program(self, *args: Any, backward: bool = False, **kwargs: Any) -> Program:
        """Return the program for these arguments, which may be Specs, or its backward.

        If no Tensor requires a gradient, the backward program is that for all the float arrays.
        """
        return self._step(*self._lookup(args, kwargs), backward)[0].program

    def _step(self, leaves: list[Any], trace: Trace, backward: bool) -> tuple[LazyProgram, Mask]:
        """What would run, and which of the inputs' gradients are wanted."""
        operands = leaves + trace.captured
        wanted = tuple(type(x) is Tensor and bool(x._levels()) for x in operands)
        if not any(wanted):
            if not backward:
                return trace.staged.inference, wanted
            inputs = trace.staged.program.inputs
            wanted = tuple(is_float(value.dtype) and not value.weak for value in inputs)
        training = trace.staged.training(wanted)
        return training.backward if backward else training.forward, wanted

    def _lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Trace]:
        leaves, tree = trees.flatten((*args, kwargs) if kwargs else args, is_dynamic)
        inputs = self._inputs(args, leaves)
        signature = tuple([(x.shape, x.dtype, x.device, x.weak) for x in inputs])
        key = tree, bool(kwargs), signature, _flag_values(flags.generation())
        try:
            trace = self._traces.get(key)
        except TypeError as error:
            raise TypeError(
                f"an argument that is not an array or a float must be hashable: {error}"
            ) from None
        if trace is None or not all(holds() for holds in trace.assumptions):
            trace = self._trace(tree, inputs, has_keywords=bool(kwargs))
            with self._lock:
                self._traces[key] = trace
                if len(self._traces) > _MOST_TRACES:
                    del self._traces[next(iter(self._traces))]
        return leaves, trace

    def _inputs(self, args: tuple[Any, ...], leaves: list[Any]) -> list[Value]:
        inputs = [tracing.input_value(leaf) for leaf in leaves]
        if self._specs is not None:
            if len(self._specs) > len(args):
                raise TypeError(f"there are {len(self._specs)} specs for {len(args)} arguments")
            for position, spec in enumerate(_leaf_specs(self._specs, args)):
                if spec is not None:
                    device = spec.device or inputs[position].device
                    inputs[position] = Value(spec.shape, spec.dtype, device)
        return inputs

    def _trace(self, tree: trees.Tree, inputs: list[Value], has_keywords: bool) -> Trace:
        def function(*tensors: Tensor) -> Any:
            args = tree.build(tensors)
            return self._function(*args[:-1], **args[-1]) if has_keywords else self._function(*args)

        fixed, _ = trees.flatten(tree.build([None] * len(inputs)), lambda x: x is not None)
        guards = Guards([self._function, *fixed])
        assumptions: list[tracing.Assumption] = []
        with tracing.noting_assumptions(assumptions):
            tracer, outputs, out_tree = tracing.record(function, inputs)
        captured = [tensor for tensor, _ in tracer.captured.values()]
        assert isinstance(tree, trees.Branch)
        in_tree = trees.Branch(tuple, None, tree.children + (trees.LEAF,) * len(captured))
        program = tracer.finish(outputs, in_tree=in_tree, out_tree=out_tree).verify()
        assumptions.append(guards.after_trace(captured))

        def transform(program: Program) -> Program:
            with tracing.noting_assumptions(assumptions):
                return self._pipeline.transform(program)

        return Trace(
            Staged(program, self._pipeline._replace(transform=transform)), captured, assumptions
        )


def _leaf_specs(specs: Sequence[Any], args: tuple[Any, ...]) -> list[Spec | None]:
    """One Spec or None for each array in the arguments that have specs."""
    found: list[Spec | None] = []
    for position, (nest, argument) in enumerate(zip(specs, args, strict=False)):
        declared, tree = trees.flatten(nest, lambda leaf: True)
        for spec, part in zip(
            declared, tree.leaves_of(argument, f"argument {position}"), strict=True
        ):
            count = len(trees.flatten(part, is_dynamic)[0])
            if spec is not None and not (isinstance(spec, Spec) and is_dynamic(part)):
                raise TypeError(
                    f"argument {position}: cannot declare {type(part).__name__} as {spec!r}"
                )
            found += [spec] * count
    return found


def apply_passes(program: Program, passes: Iterable[Pass]) -> Program:
    for each in passes:
        program = each(program)
        if not isinstance(program, Program):
            name = getattr(each, "__name__", repr(each))
            raise TypeError(f"the pass {name} should return a program, got {program!r}")
    return program


def _decompose_as_flagged(program: Program) -> Program:
    forward, backward = flags.value("prim_forward"), flags.value("prim_backward")
    return decompose(program, forward, backward) if forward or backward else program


def to_static(f: Callable[..., Any], passes: Iterable[Pass] = ()) -> StaticFunction:
    """Run ``f`` as a program: traced, put through ``passes``, then decomposed as the flags say.

    Arrays, floats and captured Tensors are inputs of the program. Other arguments are fixed, and a
    new one, a new shape or a changed flag traces again. The results are Tensors, and can be
    differentiated to any order.
    """
    steps = (*passes, _decompose_as_flagged)
    return StaticFunction(f, Pipeline(functools.partial(apply_passes, passes=steps)))
