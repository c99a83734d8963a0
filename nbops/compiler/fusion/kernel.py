"""The description of a fused kernel, from which code is generated for every device.

It holds no sizes, strides or names, so equal groups share their code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbops.compiler.fusion import rules
from nbops.compiler.fusion.roots import Leaf, Roots
from nbops.compiler.fusion.rules import Axes, AxisMap, composed, core
from nbops.dtypes import wide
from nbops.ir import Node, Program, Value, dims
from nbops.ir.dims import Shape

#: Each reduction, and the op that combines two of its terms.
REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}

_LARGEST_MULTIPLIED_POWER = 16
# These give a 16-bit float back exactly. After any other op it is rounded, as it is when run alone:
# or else nothing might equal a maximum that was stored.
_EXACT = ("where", "maximum", "minimum", "negative", "abs", "sign", "floor")
_UNLISTED = ("load", "constant", "number", "round")


class KernelOp(NamedTuple):
    """One operation of a fused kernel. 16-bit floats are held in float32.

    ``detail`` is a load's read, a number's position, a constant's text, a reduction's axes, or
    the dtype to round to.
    """

    op: str
    dtype: np.dtype
    arguments: tuple[int, ...] = ()
    detail: Any = None


class ArrayAccess(NamedTuple):
    """An array that is read or written. ``axes`` has the loop's axis for each of its own."""

    position: int  # of the node's input that is read, or of the instruction that is written
    axes: tuple[int | None, ...]
    loose: Axes = ()  # the loop's axes along which it may turn out to have size 1


@dataclass(frozen=True, repr=False)
class FusedKernel:
    static: tuple[bool, ...]  # for each axis of the loop, whether its size is a fixed number
    folded: Axes
    instructions: tuple[KernelOp, ...]
    reads: tuple[ArrayAccess, ...]
    writes: tuple[ArrayAccess, ...]

    def __repr__(self) -> str:
        return f"<{' '.join(each.op for each in self.instructions if each.op not in _UNLISTED)}>"


def _all_axes(value: Value, axes: AxisMap) -> tuple[int | None, ...]:
    following = iter(axes)
    return tuple([None if size == 1 else next(following) for size in value.shape])


class KernelBuilder:
    """Turns the members of one group into instructions."""

    def __init__(
        self, program: Program, roots: Roots, domain: Shape, members: dict[Value, Axes]
    ) -> None:
        self.program, self.roots, self.domain, self.members = program, roots, domain, members
        self.inputs: dict[Value, int] = {}
        self.numbers: list[dims.Sym] = []
        self._instructions: dict[KernelOp, int] = {}
        self._reads: list[ArrayAccess] = []
        self._done: dict[Leaf, int] = {}

    def kernel(self, results: Sequence[Value], folded: Axes) -> FusedKernel:
        writes = []
        for value in results:
            reduced = rules.reduced_axes(self.roots.roots[value].node)
            axes = rules.others(reduced, len(self.domain)) if reduced else self.members[value]
            index = self._compute((value, axes))
            last = list(self._instructions)[index]
            if last.op == "round" and last.detail == value.dtype:  # the store rounds
                index = last.arguments[0]
            writes.append(ArrayAccess(index, _all_axes(value, axes)))
        static = tuple(type(size) is int for size in self.domain)
        return FusedKernel(
            static, folded, tuple(self._instructions), tuple(self._reads), tuple(writes)
        )

    def _compute(self, goal: Leaf) -> int:
        stack = [goal]
        while stack:
            value, axes = leaf = stack.pop()
            if leaf in self._done:
                continue
            if value not in self.members and not self.roots.is_inlined(value):
                self._done[leaf] = self._fetch(value, axes)
                continue
            node, maps, *_ = self.roots.expressions[value]
            loop = self.members.get(value, axes)
            operands = [(x, composed(at, loop)) for x, at in zip(node.inputs, maps, strict=True)]
            if missing := [operand for operand in operands if operand not in self._done]:
                stack += [leaf, *reversed(missing)]
            else:
                self._done[leaf] = self._apply(node, *map(self._done.__getitem__, operands))
        return self._done[goal]

    def _emit(self, op: str, dtype: np.dtype, *arguments: int, detail: Any = None) -> int:
        instruction = KernelOp(op, wide(dtype), arguments, detail)
        return self._instructions.setdefault(instruction, len(self._instructions))

    def _constant(self, number: Any, dtype: np.dtype) -> int:
        with np.errstate(all="ignore"):
            held = np.full((), number, dtype).astype(wide(dtype)).item()
        return self._emit("constant", dtype, detail=repr(held))

    def _fetch(self, value: Value, axes: AxisMap) -> int:
        if value in self.roots.literals:
            return self._constant(value.device.to_numpy(self.program.constants[value]), value.dtype)
        sizes = zip(axes, core(value.shape), strict=True)
        loose = tuple(axis for axis, size in sizes if size != self.domain[axis])
        position = self.inputs.setdefault(value, len(self.inputs))
        self._reads.append(ArrayAccess(position, _all_axes(value, axes), loose))
        return self._emit("load", value.dtype, detail=len(self._reads) - 1)

    def _apply(self, node: Node, *arguments: int) -> int:
        name, dtype = node.name, node.outputs[0].dtype
        if name in rules.VIEWS or name == "identity":
            return arguments[0]
        if name == "full":
            number = node.attrs["value"]
            if not isinstance(number, dims.Sym):
                return self._constant(number, dtype)
            self.numbers.append(number)
            index = self._emit("number", dtype, detail=len(self.numbers) - 1)
        elif name == "pow":
            index = self._power(arguments[0], node.attrs["exponent"], wide(dtype))
        elif name == "cast" and wide(node.inputs[0].dtype) == wide(dtype):
            index = arguments[0]
        else:
            index = self._emit(name, dtype, *arguments, detail=rules.reduced_axes(node) or None)
        if dtype == wide(dtype) or name in _EXACT:
            return index
        return self._emit("round", dtype, index, detail=dtype)

    def _power(self, base: int, exponent: float, dtype: np.dtype) -> int:
        if exponent == 0.5:
            return self._emit("sqrt", dtype, base)
        if not (abs(exponent) <= _LARGEST_MULTIPLIED_POWER and exponent == int(exponent)):
            return self._emit("elementwise_pow", dtype, base, self._constant(exponent, dtype))
        if exponent == 0:
            return self._constant(1, dtype)
        if exponent < 0:
            base = self._emit("divide", dtype, self._constant(1, dtype), base)
        result = base
        for bit in f"{abs(int(exponent)):b}"[1:]:
            result = self._emit("multiply", dtype, result, result)
            if bit == "1":
                result = self._emit("multiply", dtype, result, base)
        return result
