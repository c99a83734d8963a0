"""Running a program on arrays, one op at a time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbops import flags
from nbops.dtypes import as_dtype
from nbops.ir import dims, trees
from nbops.ir.op import Attrs, Op
from nbops.ir.values import Spec, Value, describe, resolve
from nbops.runtime.arrays import as_array
from nbops.runtime.devices import CPU, Array, Device

if TYPE_CHECKING:
    from nbops.ir.program import Node, Program


def is_dynamic(argument: Any) -> bool:
    """Whether an argument is an input of a program. The others are part of its structure."""
    return (
        isinstance(argument, float | np.ndarray | np.generic | Spec)
        or hasattr(argument, "_nbops_array")
        or hasattr(argument, "__dlpack__")
    )


def to_array(data: Any) -> Array:
    """Anything array-like as a NumPy or CuPy array of a supported dtype, uncopied if it can be."""
    if type(data) is not np.ndarray and hasattr(data, "__dlpack__"):
        data = as_array(data, "data")
    else:
        data = np.asarray(data)
    dtype = as_dtype(data.dtype)
    return data if dtype == data.dtype else data.astype(dtype)


def run_op(op: Op, device: Device, arrays: Sequence[Array], attrs: Attrs) -> Sequence[Array]:
    """An op's results, always as a sequence of arrays."""
    try:
        if device is CPU:
            results = op.on_cpu(*arrays, **attrs)
        else:
            with device.activate():
                results = op.forward(device, *arrays, **attrs)
    except ValueError:
        if op.builtin:
            op.result_specs(arrays, attrs)  # the shape rule words a fault better than NumPy does
        raise
    if op.multiple:
        return [unscalar(result) for result in results]
    return (unscalar(results),)


def unscalar(result: Any) -> Array:
    """NumPy returns a scalar where it should return an array of no dimensions."""
    return np.asarray(result) if isinstance(result, np.generic) else result


def device_of_node(node: "Node") -> Device:
    """Where a node runs: where its operands are, or its result if it has none."""
    return (node.inputs or node.outputs)[0].device


class Signature:
    """Checks the arguments of a program, and reads the symbolic sizes off them."""

    def __init__(self, program: "Program") -> None:
        self.inputs = program.inputs
        self.constraints = program.constraints
        self.tree = program.in_tree or trees.sequence(len(program.inputs))
        self.names = [f"argument {path[1:].replace(']', '', 1)}" for path in self.tree.paths()]

    def leaves(self, args: tuple[Any, ...]) -> list[Any]:
        """The inputs, from arguments nested as when traced, or from the arrays alone."""
        try:
            return self.tree.leaves_of(args, "args")
        except TypeError as error:
            if len(args) == len(self.inputs) and all(map(is_dynamic, args)):
                return list(args)
            raise TypeError(f"the program was traced with other arguments: {error}") from None

    def bind(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The size of each symbol. Errors name the argument and the dimension at fault."""
        sizes: dict[str, Any] = {}
        origins: dict[str, str] = {}
        derived = []
        for name, value, array in zip(self.names, self.inputs, arrays, strict=True):
            if array.dtype != value.dtype:
                raise TypeError(f"{name} should be {describe(value)}, got {describe(array)}")
            if len(array.shape) != len(value.shape):
                raise ValueError(f"{name} should be {describe(value)}, got {describe(array)}")
            if array.shape == value.shape and dims.is_concrete(value.shape):
                continue
            for axis, (declared, size) in enumerate(zip(value.shape, array.shape, strict=True)):
                where = f"dimension {axis} of {name}"
                symbol = declared.name if isinstance(declared, dims.Sym) else None
                if symbol is not None and symbol not in sizes:
                    sizes[symbol], origins[symbol] = size, where
                else:
                    derived.append((where, declared, size))
        self._check(sizes, origins, derived)
        return sizes

    def _check(self, sizes: dims.Sizes, origins: dict[str, str], derived: list[Any]) -> None:
        def explain(*mentioned: dims.Dim) -> str:
            symbols = dims.symbols_of(mentioned)
            return "".join(f"; {name} is {sizes[name]}, from {origins[name]}" for name in symbols)

        # Inside another trace the sizes may be symbols again, and that trace takes the constraints.
        for constraint in self.constraints:
            relation, left, right, reason = constraint
            found = dims.evaluate(left, sizes), dims.evaluate(right, sizes)
            if not dims.is_concrete(found):
                dims.require(found[0], relation, found[1], reason)
            elif not dims.RELATIONS[relation](*found):
                raise ValueError(
                    f"the program needs that {constraint} ({reason}){explain(left, right)}"
                )
        for where, declared, size in derived:
            expected = dims.evaluate(declared, sizes)
            if not dims.is_concrete((size, expected)):
                dims.require(size, "equals", expected, f"{where} should be {expected}")
            elif size != expected:
                raise ValueError(f"{where} should be {declared}, got {size}{explain(declared)}")


class _Step(NamedTuple):
    node: "Node"
    device: Device
    last_used: tuple[Value, ...]


class Interpreter:
    """Runs the nodes in order, and drops each array after its last use.

    Results may share memory with the inputs and the constants.
    """

    def __init__(self, program: "Program") -> None:
        self.inputs = program.inputs
        self.outputs = program.outputs
        self.constants = program.constants
        self.signature = program.signature
        self.steps: list[_Step] = []
        used = set(program.outputs)
        for node in reversed(program.nodes):
            last_used = tuple({*node.inputs, *node.outputs} - used)
            used.update(last_used)
            self.steps.append(_Step(node, device_of_node(node), last_used))
        self.steps.reverse()

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        sizes = self.signature.bind(arrays)
        checked = flags.value("cinn_check_jit_instruction_shape")
        held = {**self.constants, **dict(zip(self.inputs, arrays, strict=True))}
        with np.errstate(all="ignore"):
            for node, device, last_used in self.steps:
                attrs = resolve_attrs(node.attrs, sizes)
                operands = [held[value] for value in node.inputs]
                results = run_op(node.op, device, operands, attrs)
                if checked or not node.op.builtin:
                    check_results(node, results, sizes)
                held.update(zip(node.outputs, results, strict=True))
                del operands, results
                for value in last_used:
                    del held[value]
        return [held[value] for value in self.outputs]


def resolve_attrs(attrs: Attrs, sizes: dims.Sizes) -> Attrs:
    return {name: resolve(value, sizes) for name, value in attrs.items()} if sizes else attrs


def check_results(node: "Node", results: Sequence[Array], sizes: dims.Sizes) -> None:
    """Compare what an op returned with what its shape rule promised."""
    made = [Spec.of(result) for result in results]
    promised = [resolve(Spec.of(value), sizes) for value in node.outputs]
    if made != promised:
        raise ValueError(
            f"{node.op.name} returned {', '.join(map(describe, made))}, "
            f"but its shape rule gives {', '.join(map(describe, promised))}"
        )


def input_array(argument: Any, value: Value, name: str) -> Array:
    """An argument as an array on its input's device. A Python number takes the input's dtype."""
    if type(argument) is float or type(argument) is int:
        fits = type(argument) is int or value.dtype.kind not in "biu"
        argument = np.asarray(argument, value.dtype if fits else None)
    elif isinstance(argument, Spec) or not is_dynamic(argument):
        raise TypeError(f"{name} should be an array, got {type(argument).__name__}")
    return value.device.asarray(to_array(argument))


def call_on_arrays(program: "Program", arguments: Sequence[Any]) -> list[Array]:
    """Results that the caller owns: none shares memory with an input, a constant or another."""
    arrays = list(map(input_array, arguments, program.inputs, program.signature.names))
    taken = {id(array) for array in (*arrays, *program.constants.values())}
    results = []
    for value, result in zip(program.outputs, program.interpreter(arrays), strict=True):
        if result.base is not None or id(result) in taken:
            with value.device.activate():
                result = result.copy()
        taken.add(id(result))
        results.append(result)
    return results
