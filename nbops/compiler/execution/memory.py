"""Memory planning: cutting a fused program into segments, and reusing buffers by liveness.

A *segment* is a run of ops that generated code performs, with no Python between them. A value that
never leaves its segment lives in a numbered buffer, which a later value takes over once it is dead.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nbops.compiler.fusion import rules
from nbops.compiler.fusion.epilogues import is_thin_product
from nbops.compiler.fusion.fusing import is_fused
from nbops.ir import Node, Program, Value
from nbops.ir.execution import device_of_node
from nbops.ir.program import format_program
from nbops.runtime.devices import Device

ASSEMBLIES = ("concatenate", "unslice", "pad")

_MOST_PLANS = 8  # of one view


class KernelSegment(NamedTuple):
    device: Device
    nodes: tuple[Node, ...]  # with the views that they read
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    buffers: dict[Value, int]


def _is_generated(node: Node) -> bool:
    is_assembly = node.name in ASSEMBLIES and rules.has_native_types(node)
    return is_fused(node) or is_assembly or is_thin_product(node)


class MemoryPlan:
    """A program as ``steps``: segments, and ordinary ops. With ``apart``, each node is a step."""

    def __init__(self, program: Program, apart: bool = False) -> None:
        self.program = program
        self.steps: list[KernelSegment | Node] = []
        self._views = {
            x: n for n in program.nodes if rules.is_view(n) and not apart for x in n.outputs
        }
        self._bases: dict[Value, Value] = {}
        for value, view in self._views.items():
            self._bases[value] = self._base(view.inputs[0])
        self._made: set[int] = set()  # the views that have run as ordinary ops
        self._plans: Counter[int] = Counter()  # how many segments hold each view
        runs = _runs([node for node in program.nodes if node.outputs[0] not in self._views], apart)
        last_read = {
            self._base(x): at for at, run in enumerate(runs) for n in run for x in n.inputs
        }
        last_read |= dict.fromkeys(map(self._base, program.outputs), len(runs))
        for position, run in enumerate(runs):
            if _is_generated(run[0]):
                made = (value for node in run for value in node.outputs)
                outputs = tuple(value for value in made if last_read.get(value, 0) > position)
                self._share_views(run)
                self.steps.append(self._segment(run, outputs))
            else:
                self.steps += [*self._views_of(run[0].inputs, self._made), run[0]]
        self.steps += self._views_of(program.outputs, self._made)

    def __str__(self) -> str:
        notes: dict[Value, str] = {}
        segments = [step for step in self.steps if isinstance(step, KernelSegment)]
        for number, segment in enumerate(segments):
            notes |= {x: f"in buffer {number}.{buffer}" for x, buffer in segment.buffers.items()}
        return format_program(self.program, notes)

    def _base(self, value: Value) -> Value:
        return self._bases.get(value, value)

    def _views_of(self, values: Iterable[Value], made: set[int]) -> list[Node]:
        """The view nodes that give these values, other than those already ``made``."""
        found: list[Node] = []
        for value in values:
            chain = []
            while value in self._views and id(self._views[value]) not in made:
                chain.append(self._views[value])
                made.add(id(chain[-1]))
                value = chain[-1].inputs[0]
            found += reversed(chain)
        return found

    def _share_views(self, run: Sequence[Node]) -> None:
        """A view that many segments read runs once, as an op, and is an input from then on.

        Or else each piece of a long split would cost a plan of the whole split.
        """
        for view in self._views_of((x for node in run for x in node.inputs), set()):
            self._plans[id(view)] += 1
            if self._plans[id(view)] > _MOST_PLANS:
                self.steps += self._views_of(view.outputs, self._made)
                for value in view.outputs:
                    del self._views[value]

    def _segment(self, run: Sequence[Node], outputs: tuple[Value, ...]) -> KernelSegment:
        views: set[int] = set()
        nodes = tuple(x for node in run for x in (*self._views_of(node.inputs, views), node))
        made = {value for node in nodes for value in node.outputs}
        inputs = tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))
        return KernelSegment(
            device_of_node(run[0]), nodes, inputs, outputs, self._buffers(run, outputs)
        )

    def _buffers(self, run: Sequence[Node], outputs: tuple[Value, ...]) -> dict[Value, int]:
        """The buffer freed last is taken first, as it is the likeliest to be in a cache."""
        last_reader = {self._base(value): node for node in run for value in node.inputs}
        leaving = set(outputs)
        buffers: dict[Value, int] = {}
        free: dict[Any, list[int]] = {}
        numbers = itertools.count()
        for node in run:
            for value in node.outputs:
                if value not in leaving:
                    spare = free.get(_size_class(value))
                    buffers[value] = spare.pop() if spare else next(numbers)
            for value in dict.fromkeys(map(self._base, node.inputs)):
                if value in buffers and last_reader[value] is node:
                    free.setdefault(_size_class(value), []).append(buffers[value])
        return buffers


def _runs(nodes: Sequence[Node], apart: bool) -> list[list[Node]]:
    def kind(node: Node) -> Any:
        return device_of_node(node) if _is_generated(node) and not apart else id(node)

    return [list(run) for _, run in itertools.groupby(nodes, kind)]


def _size_class(value: Value) -> Any:
    """Values of one class differ in size by less than a factor of two, whatever the symbols are."""
    fixed = math.prod(size for size in value.shape if type(size) is int) * value.dtype.itemsize
    symbolic = sorted((size for size in value.shape if type(size) is not int), key=hash)
    return (fixed - 1).bit_length(), tuple(symbolic)
