"""Greedy loop fusion: merging the loops of roots into groups, without making a cycle.

A group loops over its ``domain``. Its ``folded`` axes make up a *row*: reductions over just those
axes finish inside the kernel, and later ops may read them. A root that lacks those axes is computed
once for each row. Any other reduction can only be a result of the group.
"""

import heapq
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from nbops.compiler.fusion import rules
from nbops.compiler.fusion.roots import Roots
from nbops.compiler.fusion.rules import Axes, composed, core, others
from nbops.ir import Node, Program, Value, dims
from nbops.ir.dims import Shape
from nbops.runtime.devices import CPU

_COSTLIEST_GROUP = 640  # beyond it registers spill, and compiling takes long
_MOST_OPERANDS = 44  # leaves and roots: a GPU kernel's parameters must fit in 4 KB
_ROW_WORK = 32  # the cost that a short row may carry in scalar arithmetic
_LONG_ROW = 128
_LONGEST_LONE_ROW = 1 << 16  # one thread or block takes a row, so a few would idle the rest
_FEW_ROWS = 64
_LONGEST_COLUMN = 1024  # for folds across the contiguous axis, which stride through memory
# A merge is never needed, so giving up on one keeps the pass linear and the program right.
_LONGEST_SEARCH = 256  # edges
_MOST_SIBLINGS = 16


@dataclass(eq=False)
class FusionGroup:
    """Roots that become one kernel, or else one node that stays as it is."""

    position: int
    node: Node | None = None
    domain: Shape = ()
    folded: Axes = ()
    #: Each root, with the axes of the domain that its loop covers.
    members: dict[Value, Axes] = field(default_factory=dict)
    inputs: dict[Value, None] = field(default_factory=dict)
    cost: int = 0
    readers: list[Value] = field(default_factory=list)  # a result of each unit that reads it


class Grouping:
    def __init__(self, program: Program, roots: Roots) -> None:
        self.roots = roots
        self.units: dict[FusionGroup, None] = {}
        self.home: dict[Value, FusionGroup] = {}
        self._siblings: dict[Value, deque[Value]] = {}  # the roots that last read each
        for position, node in enumerate(program.nodes):
            if node.outputs[0] in roots.roots:
                self._add_root(position, node)
            elif node.outputs[0] in roots.arrays or not roots.is_inlined(node.outputs[0]):
                self._add(FusionGroup(position, node, inputs=dict.fromkeys(node.inputs)), node)

    def in_order(self) -> list[FusionGroup]:
        """Sort the groups topologically. Transfers go first, or they would cut a graph in two."""
        waiting = {unit: len(self._parents(unit)) for unit in self.units}
        children: dict[FusionGroup, list[FusionGroup]] = {unit: [] for unit in self.units}
        for unit in self.units:
            for parent in self._parents(unit):
                children[parent].append(unit)
        ready = sorted((_urgency(unit), unit) for unit, count in waiting.items() if not count)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            for child in children[order[-1]]:
                waiting[child] -= 1
                if not waiting[child]:
                    heapq.heappush(ready, (_urgency(child), child))
        return order

    def _parents(self, unit: FusionGroup) -> dict[FusionGroup, None]:
        return {self.home[value]: None for value in unit.inputs if value in self.home}

    def _add(self, unit: FusionGroup, node: Node) -> None:
        for parent in self._parents(unit):
            parent.readers.append(node.outputs[0])
        self.units[unit] = None
        self.home.update(dict.fromkeys(node.outputs, unit))

    def _add_root(self, position: int, node: Node) -> None:
        root = node.outputs[0]
        expression = self.roots.roots[root]
        domain = core(rules.loop_shape(node))
        unit = FusionGroup(position, None, domain, (), {root: tuple(range(len(domain)))})
        unit.inputs, unit.cost = {value: None for value, _ in expression.leaves}, expression.cost
        self._add(unit, node)
        large = [value for value, axes in expression.leaves if len(axes) == len(domain)]
        producers = [value for value in unit.inputs if value in self.roots.roots]
        producers.sort(key=lambda value: value not in large)
        siblings = [other for value in large for other in self._siblings.get(value, ())]
        for other in (*producers, *siblings):
            if self.home[other] is not self.home[root]:
                self._try_merging(self.home[other], self.home[root])
        for value in large:
            self._siblings.setdefault(value, deque(maxlen=_MOST_SIBLINGS)).appendleft(root)

    def _try_merging(self, a: FusionGroup, b: FusionGroup) -> None:
        if len(a.domain) < len(b.domain):
            a, b = b, a
        operands = len({*a.inputs, *b.inputs, *a.members, *b.members})
        if a.cost + b.cost > _COSTLIEST_GROUP or operands > _MOST_OPERANDS:
            return
        for folded in self._foldings(a, b):
            joining = self._placed(b, a.domain, folded)
            if joining is not None and self._lines_up(a.members | joining, a.domain, folded):
                if not (self._has_detour(a, b) or self._has_detour(b, a)):
                    self._merge(a, b, joining, folded)
                return

    def _has_detour(self, first: FusionGroup, last: FusionGroup) -> bool:
        """Whether ``last`` may depend on ``first`` through another unit. Either end can tell."""
        verdict = self._reaches(first, last, operator.attrgetter("readers"))
        if verdict is None:
            verdict = self._reaches(last, first, operator.attrgetter("inputs"))
        return verdict is not False

    def _reaches(
        self, start: FusionGroup, goal: FusionGroup, edges: Callable[[FusionGroup], Iterable[Value]]
    ) -> bool | None:
        """Whether two or more edges lead to ``goal``, or None if that is not soon found out."""
        found, seen, steps = [start], {start, goal}, 0
        for unit in found:
            for value in edges(unit):
                following, steps = self.home.get(value), steps + 1
                if following is goal and unit is not start:
                    return True
                if steps > _LONGEST_SEARCH:
                    return None
                if following is not None and following not in seen:
                    seen.add(following)
                    found.append(following)
        return False

    def _foldings(self, a: FusionGroup, b: FusionGroup) -> Iterator[Axes]:
        """The rows that the merged group might have. ``a`` has at least the rank of ``b``."""
        if a.folded or b.folded:
            if not b.folded or (a.domain == b.domain and a.folded in ((), b.folded)):
                yield a.folded or b.folded
            return
        yield ()
        for maker, reader in ((a, b), (b, a)):
            for value in reader.inputs:
                if value in maker.members and maker.domain == a.domain:
                    axes = rules.reduced_axes(self.roots.roots[value].node)
                    if axes and self._can_fold(value, a.domain, axes):
                        yield axes
        missing = tuple(range(len(b.domain), len(a.domain)))
        if missing and b.domain and _fits_in_a_row(a.domain, missing):
            yield missing

    def _can_fold(self, reduction: Value, domain: Shape, axes: Axes) -> bool:
        if axes[-1] - axes[0] >= len(axes):
            return False
        if axes[-1] == len(domain) - 1:
            return _fits_in_a_row(domain, axes)
        sizes = domain[axes[0] : axes[-1] + 1]
        is_short = math.prod(sizes) <= _LONGEST_COLUMN if dims.is_concrete(sizes) else axes[0] > 0
        return is_short and domain in self.roots.spreads.get(reduction, ())

    def _placed(self, unit: FusionGroup, domain: Shape, folded: Axes) -> dict[Value, Axes] | None:
        if unit.domain == domain:
            return unit.members
        kept = others(folded, len(domain))
        if unit.domain != tuple(domain[axis] for axis in kept):
            return None
        row = [domain[axis] for axis in folded]
        is_short = dims.is_concrete(row) and math.prod(row) < _LONG_ROW
        if is_short and unit.cost > _ROW_WORK:
            return None
        if any(rules.reduced_axes(self.roots.roots[root].node) for root in unit.members):
            return None
        return dict.fromkeys(unit.members, kept)

    def _lines_up(self, members: dict[Value, Axes], domain: Shape, folded: Axes) -> bool:
        """Whether each read of a member is of the element that the loop has just computed."""
        rank = len(domain)
        by_columns = bool(folded) and folded[-1] != rank - 1
        places: dict[Value, Axes | None] = {}
        for root, loop in members.items():
            axes = rules.reduced_axes(self.roots.roots[root].node)
            splits_row = not (set(folded) <= set(axes) or set(folded).isdisjoint(axes))
            if axes and axes != folded and (by_columns or splits_row):
                return False
            places[root] = loop if not axes else others(axes, rank) if axes == folded else None
        return all(
            places[value] == composed(axes, loop)
            for root, loop in members.items()
            for value, axes in self.roots.roots[root].leaves
            if value in places
        )

    def _merge(
        self, a: FusionGroup, b: FusionGroup, joining: dict[Value, Axes], folded: Axes
    ) -> None:
        a.members.update(joining)
        a.inputs = {value: None for value in a.inputs | b.inputs if value not in a.members}
        a.folded, a.cost, a.position = folded, a.cost + b.cost, max(a.position, b.position)
        a.readers = [value for value in a.readers + b.readers if value not in a.members]
        self.home.update(dict.fromkeys(b.members, a))
        del self.units[b]


def _fits_in_a_row(domain: Shape, axes: Axes) -> bool:
    rows, row = domain[: axes[0]], domain[axes[0] :]
    if not dims.is_concrete(row):
        return bool(rows) or len(row) == 1
    many = not dims.is_concrete(rows) or math.prod(rows) >= _FEW_ROWS
    return many or math.prod(row) <= _LONGEST_LONE_ROW


def _urgency(unit: FusionGroup) -> tuple[bool, int]:
    node = unit.node
    is_transfer = node is not None and (
        node.name == "to_device" or all(x.device is CPU and not x.shape for x in node.inputs)
    )
    return not is_transfer, unit.position
