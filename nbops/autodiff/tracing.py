"""Tracing a function into a ``Program``, and replaying a program's ops on Tensors."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from nbops.autodiff import ownership
from nbops.autodiff.dispatch import apply, as_tensor, leaked_value
from nbops.autodiff.functional import decomposition_vjp
from nbops.autodiff.ownership import NOTHING_BORROWED, Borrowed
from nbops.autodiff.rules import Rule
from nbops.autodiff.state import MODE, Mode, in_mode, tick
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import FLOAT64
from nbops.ir import REGISTRY, Node, Op, Program, Spec, TraceError, Value, dims, trees
from nbops.ir.execution import device_of_node, input_array, resolve_attrs, to_array
from nbops.ir.op import Attrs
from nbops.ir.values import is_dynamic
from nbops.runtime.devices import CPU, Array, Device, device_of

# What Python's own operators do to floats: the result is still a Python float.
_KEEPS_WEAK = {"add", "subtract", "multiply", "divide", "floor_divide", "remainder"}
_KEEPS_WEAK |= {"negative", "pow", "elementwise_pow", "abs"}

Assumption = Callable[[], bool]
_ASSUMPTIONS: ContextVar[list[Assumption] | None] = ContextVar("assumptions", default=None)


@contextmanager
def noting_assumptions(assumptions: list[Assumption]) -> Iterator[None]:
    """Collect a test for each outside array or Tensor that becomes a constant: is it unchanged?"""
    token = _ASSUMPTIONS.set(assumptions)
    try:
        yield
    finally:
        _ASSUMPTIONS.reset(token)


def assume(assumption: Assumption) -> None:
    assumptions = _ASSUMPTIONS.get()
    if assumptions is not None:
        assumptions.append(assumption)


class Tracer:
    """Builds a program from the ops applied while it is ``active``, whatever their operands."""

    def __init__(self, inputs: Iterable[Value]) -> None:
        self.inputs = tuple(inputs)
        self.nodes: list[Node] = []
        self.constants: dict[Value, Array] = {}
        self.constraints: dict[Any, dims.Constraint] = {}
        #: The Tensors from outside that ops have read, and the values that stand for them.
        self.captured: dict[int, tuple[Tensor, Value]] = {}
        #: How often an array or a Tensor from outside has been read.
        self.outside_reads = 0
        self.floor = tick()
        self._external = set(self.inputs)
        self._known = set(self.inputs)
        self._constant_values: dict[Any, Value] = {}
        self._stopped: dict[Value, Value] = {}
        self._numbers: set[Value] = set()

    @contextmanager
    def active(self) -> Iterator[None]:
        with in_mode(Mode(self, self.floor)), dims.collecting(self.constraints):
            yield

    def new_input(self, like: Any, device: Device) -> Tensor:
        """Add an input after the others."""
        value = Value(like.shape, like.dtype, device)
        self.inputs += (value,)
        self._known.add(value)
        self._external.add(value)
        return Tensor(value, device)

    def knows(self, tensor: Tensor) -> bool:
        return type(tensor._data) is Value and tensor._data in self._known

    def is_intermediate(self, tensor: Tensor) -> bool:
        """Whether the traced function made this Tensor, so that nobody outside can see it."""
        return self.knows(tensor) and tensor._data not in self._external

    def update_state(self, state: Tensor, value: Tensor, refusal: str) -> None:
        """A program cannot change what is outside it."""
        if not self.knows(state):
            raise TraceError.at_user_line(refusal)
        state._become(value)

    def lift(self, tensor: Tensor, borrowed: Borrowed = NOTHING_BORROWED) -> Value:
        """The value that stands for a Tensor."""
        data = tensor._data
        if type(data) is Value and data in self._known:
            return data
        self.outside_reads += 1
        if id(data) in borrowed:
            contents = ownership.snapshot(data)
            assume(_still_holds(data, contents))
            return self.constant(contents, tensor._device)
        if id(tensor) not in self.captured:
            weak = type(data) is Value and data.weak
            value = Value(data.shape, data.dtype, tensor._device, weak)
            self.captured[id(tensor)] = tensor, value
            self._known.add(value)
            self._external.add(value)
        return self.captured[id(tensor)][1]

    def constant(self, array: Array, device: Device, key: Any = None) -> Value:
        """The value for an array that nobody will change."""
        key = key or (id(array), device)
        if key not in self._constant_values:
            self._constant_values[key] = value = Value(array.shape, array.dtype, device)
            self.adopt_constant(value, device.asarray(array))
        return self._constant_values[key]

    def adopt_constant(self, value: Value, array: Array) -> None:
        self.constants[value] = array
        self._known.add(value)

    def number(self, array: np.ndarray, device: Device) -> Value:
        """The value for a Python number, given as an array of the dtype that it is used in."""
        value = self.constant(array, device, key=(array.tobytes(), array.dtype, device))
        self._numbers.add(value)
        return value

    def emit(
        self, op: Op, inputs: Sequence[Value], attrs: Attrs, device: Device
    ) -> Sequence[Value]:
        """Append one op, and return its results."""
        unrecorded = MODE.get().floor > self.floor and op.differentiable
        if unrecorded:  # under no_grad, which must still hold when the program is differentiated
            inputs = [self._stop_gradient(value) for value in inputs]
        weak = op.name in _KEEPS_WEAK and self._all_weak(inputs)
        target = attrs["target"] if op.name == "to_device" else device
        specs = op.result_specs(inputs, attrs)
        outputs = tuple([Value(spec.shape, spec.dtype, target, weak) for spec in specs])
        self.append(Node(op, tuple(inputs), outputs, attrs))
        if op.name == "full" and not specs[0].shape and type(attrs["value"]) is dims.Sym:
            self._numbers.update(outputs)
        if unrecorded:
            self._stopped.update(zip(outputs, outputs, strict=True))
        return outputs

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self._known.update(node.outputs)

    def rule_from_decomposition(self, op: Op) -> Rule:
        """A rule for a composite that has none, so that the program can keep it whole."""
        return Rule(op, functools.partial(decomposition_vjp, op), inline=True)

    def _all_weak(self, inputs: Sequence[Value]) -> bool:
        return any(value.weak for value in inputs) and all(
            value.weak or value in self._numbers for value in inputs
        )

    def _stop_gradient(self, value: Value) -> Value:
        if value in self.constants or value.weak:
            return value
        if value not in self._stopped:
            (self._stopped[value],) = self.emit(
                REGISTRY["stop_gradient"], [value], {}, value.device
            )
        return self._stopped[value]

    def freeze_captured(self) -> None:
        """Turn the captured Tensors into constants."""
        for tensor, value in self.captured.values():
            if type(tensor._data) is Value:
                raise leaked_value()
            self.constants[value] = tensor._data
            assume(_unchanged(tensor))
        self.captured = {}

    def finish_nested(self, outputs: Iterable[Value]) -> tuple[Program, list[Tensor]]:
        """A program to ``evaluate`` at once, and the Tensors that are its last inputs."""
        for relation, left, right, reason in self.constraints.values():
            dims.require(left, relation, right, reason)  # the sizes are an enclosing trace's
        return self.finish(outputs).pruned(), [tensor for tensor, _ in self.captured.values()]

    def finish(self, outputs: Iterable[Value], **fields: Any) -> Program:
        """The program. Tensors that are still ``captured`` are its last inputs."""
        inputs = self.inputs + tuple(value for _, value in self.captured.values())
        constraints = tuple(self.constraints.values())
        nodes = tuple(self.nodes)
        return Program(inputs, nodes, tuple(outputs), self.constants, constraints, **fields)


def update_state(state: Tensor, value: Tensor, refusal: str) -> None:
    """Give a layer's buffer its next value. ``refusal`` is the error if a trace cannot follow."""
    tracer = MODE.get().tracer
    if tracer is None:
        state._become(value)
    else:
        tracer.update_state(state, value, refusal)


def _still_holds(array: Array, contents: Array) -> Assumption:
    # A temporary dies, and then nobody can change it. A view can be changed through its base.
    find = weakref.ref(array) if array.base is None else lambda: array
    return lambda: (now := find()) is None or ownership.same_bits(now, contents)


def _unchanged(tensor: Tensor) -> Assumption:
    data = tensor._data
    return lambda: tensor._data is data


def input_value(argument: Any) -> Value:
    """A program input like an array, a Tensor, a Spec or a Python float."""
    if type(argument) is float:
        return Value((), FLOAT64, CPU, weak=True)
    if type(argument) is Tensor:
        weak = type(argument._data) is Value and argument._data.weak
        return Value(argument.shape, argument.dtype, argument._device, weak)
    if isinstance(argument, Spec):
        return Value(argument.shape, argument.dtype, argument.device or CPU)
    array = to_array(argument)
    return Value(array.shape, array.dtype, device_of(array))


def _is_result(leaf: Any) -> bool:
    return type(leaf) is dims.Sym or (is_dynamic(leaf) and type(leaf) is not float)


def record(
    function: Callable[..., Any], inputs: Sequence[Value]
) -> tuple[Tracer, list[Value], trees.Tree]:
    """Trace ``function(*tensors)``. Returns the tracer, the results and how they nest."""
    tracer = Tracer(inputs)
    with tracer.active():
        result = function(*[Tensor(value, value.device) for value in inputs])
        leaves, out_tree = trees.flatten(result, _is_result)
        return tracer, [tracer.lift(as_tensor(leaf)) for leaf in leaves], out_tree


def trace(f: Callable[..., Any], *args: Any) -> Program:
    """Record the ops that ``f(*args)`` applies, as written.

    Arrays, Tensors, Specs and floats become the program's inputs. Other arguments are fixed, and so
    are the present contents of the arrays and Tensors that ``f`` captures.
    """
    leaves, in_tree = trees.flatten(args, is_dynamic)
    inputs = [input_value(leaf) for leaf in leaves]
    tracer, outputs, out_tree = record(lambda *tensors: f(*in_tree.build(tensors)), inputs)
    tracer.freeze_captured()
    return tracer.finish(outputs, in_tree=in_tree, out_tree=out_tree).verify()


def input_tensors(program: Program, arguments: Sequence[Any]) -> list[Tensor]:
    """A program's arguments as Tensors."""
    tensors = []
    for argument, value, name in zip(
        arguments, program.inputs, program.signature.names, strict=True
    ):
        if type(argument) is not Tensor:
            argument = as_tensor(input_array(argument, value, name), value.device)
        elif argument._device is not value.device:
            raise ValueError(f"{name} should be on {value.device.name}, got {argument.device}")
        tensors.append(argument)
    return tensors


def replay(program: Program, arguments: Sequence[Any]) -> list[Tensor]:
    """Apply a program's ops to Tensors, so that the tape and an enclosing trace see them."""
    tensors = input_tensors(program, arguments)
    tracer = MODE.get().tracer
    if program.source is not None and (tracer or any(tensor._levels() for tensor in tensors)):
        program = program.source
    return evaluate(program, tensors, program.signature.bind(tensors))


def _apply_node(node: Node, operands: list[Tensor], attrs: Attrs) -> Sequence[Tensor]:
    results = apply(node.op, operands, attrs, device_of_node(node))
    return results if node.op.multiple else [results]


def evaluate(
    program: Program,
    inputs: Sequence[Tensor],
    sizes: dims.Sizes,
    run: Callable[[Node, list[Tensor], Attrs], Sequence[Tensor] | None] | None = None,
) -> list[Tensor]:
    """``replay`` with no checks. ``run`` may give a node's results in the place of its op."""
    tracer = MODE.get().tracer
    held = dict(zip(program.inputs, inputs, strict=True))
    for value, array in program.constants.items():
        data = array if tracer is None else tracer.constant(array, value.device)
        held[value] = Tensor(data, value.device)
    with np.errstate(all="ignore"):
        for node, _, last_used in program.interpreter.steps:
            step = node, [held[value] for value in node.inputs], resolve_attrs(node.attrs, sizes)
            held.update(zip(node.outputs, (run and run(*step)) or _apply_node(*step), strict=True))
            for value in last_used:
                del held[value]
    return [held[value] for value in program.outputs]
