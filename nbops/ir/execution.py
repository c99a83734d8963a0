"""The interpreter: running a program on arrays, one op at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbops import flags
from nbops.dtypes import as_dtype
from nbops.ir import dims
from nbops.ir.op import Attrs, Node, Op
from nbops.ir.signature import Signature
from nbops.ir.values import Spec, Value, describe, is_dynamic, resolve
from nbops.runtime.arrays import as_array
from nbops.runtime.devices import CPU, Array, Device


def to_array(data: Any) -> Array:
    """Anything array-like as a NumPy or CuPy array of a supported dtype, uncopied if it can be."""
    if type(data) is not np.ndarray and hasattr(data, "__dlpack__"):
        data = as_array(data, "data")
    else:
        data = np.asarray(data)
    dtype = as_dtype(data.dtype)
    return data if dtype == data.dtype else data.astype(dtype)


def run_op(op: Op, device: Device, arrays: Sequence[Array], attrs: Attrs) -> Sequence[Array]:
    """Run an op on arrays. Its results are always a sequence."""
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
    """Turn a NumPy scalar into an array of no dimensions."""
    return np.asarray(result) if isinstance(result, np.generic) else result


def device_of_node(node: Node) -> Device:
    """Where a node runs: where its operands are, or its result if it has none."""
    return (node.inputs or node.outputs)[0].device


class Interpreter:
    """Runs the nodes in order, and drops each array after its last use.

    Results may share memory with the inputs and the constants.
    """

    def __init__(
        self,
        signature: Signature,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        constants: Mapping[Value, Array],
    ) -> None:
        self.signature = signature
        self.inputs, self.outputs, self.constants = signature.inputs, outputs, constants
        #: Each node, where it runs, and the values that nothing reads after it.
        self.steps: list[tuple[Node, Device, tuple[Value, ...]]] = []
        used = set(outputs)
        for node in reversed(nodes):
            last_used = tuple({*node.inputs, *node.outputs} - used)
            used.update(last_used)
            self.steps.append((node, device_of_node(node), last_used))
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

    def call(self, arguments: Sequence[Any]) -> list[Array]:
        """Run on a user's arguments. No result shares memory with them, a constant or another."""
        arrays = list(map(input_array, arguments, self.inputs, self.signature.names))
        taken = {id(array) for array in (*arrays, *self.constants.values())}
        results = []
        for value, result in zip(self.outputs, self(arrays), strict=True):
            if result.base is not None or id(result) in taken:
                with value.device.activate():
                    result = result.copy()
            taken.add(id(result))
            results.append(result)
        return results


def resolve_attrs(attrs: Attrs, sizes: dims.Sizes) -> Attrs:
    return {name: resolve(value, sizes) for name, value in attrs.items()} if sizes else attrs


def check_results(node: Node, results: Sequence[Array], sizes: dims.Sizes) -> None:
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
