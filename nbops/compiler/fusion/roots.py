"""Choosing *roots*, the values that get a loop of their own. The rest are inlined into them."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from nbops.compiler.fusion import rules
from nbops.compiler.fusion.rules import AxisMap, core
from nbops.dtypes import wide
from nbops.ir import REGISTRY, Kind, Node, Program, Value
from nbops.runtime.devices import CPU

_CHEAP = 3  # the cost up to which a value is computed again for each reader
_CHEAP_ON_GPU = 24  # for a value with one reader, which broadcasts it: arithmetic beats a launch
_CHEAP_SCALAR = 32  # computed once for each tile
_COSTLIEST_EXPRESSION = 240
_MOST_LEAVES = 12

Leaf = tuple[Value, AxisMap]


class Expression(NamedTuple):
    """A node with all that is inlined into it."""

    node: Node
    maps: list[AxisMap]
    leaves: dict[Leaf, None]  # what it reads from memory or from a root, in order
    cost: int


def with_dense_reshapes(program: Program) -> Program:
    """Insert a copy wherever a reshape would merge or split the axes of a view."""
    strided: set[Value] = set()
    nodes = []
    for node in program.nodes:
        if rules.is_view(node):
            (operand,) = node.inputs
            if node.name != "reshape" or (operand in strided and rules.is_fusible(node)):
                strided.update(node.outputs)
            elif operand in strided:
                dense = Value(operand.shape, operand.dtype, operand.device)
                nodes.append(Node(REGISTRY["identity"], (operand,), (dense,), {}))
                node = node._replace(inputs=(dense,))
        nodes.append(node)
    return replace(program, nodes=tuple(nodes))


def with_narrow_reductions(program: Program) -> Program:
    """Fold a cast to 16 bits into the reduction before it, if that has no other reader."""
    consumers, replaced = program.consumers(), dict[int, Node | None]()
    returned = set(program.outputs)
    for node in program.nodes:
        result = node.outputs[0]
        if node.op.kind is not Kind.REDUCTION or result in returned:
            continue
        cast, *others = consumers[result]
        narrows = cast.op is REGISTRY["cast"] and wide(cast.outputs[0].dtype) == result.dtype
        if narrows and not others and rules.is_fusible(node) and rules.is_fusible(cast):
            replaced |= {id(node): node._replace(outputs=cast.outputs), id(cast): None}
    nodes = filter(None, (replaced.get(id(node), node) for node in program.nodes))
    return replace(program, nodes=tuple(nodes))


class Roots:
    """Decides what to inline. ``roots`` are the ``expressions`` that are not inlined."""

    def __init__(self, program: Program) -> None:
        self.expressions: dict[Value, Expression] = {}
        self.roots: dict[Value, Expression] = {}
        self.literals = {value for value in program.constants if not value.shape}
        on_gpu = any(value.device is not CPU for value in program.inputs)
        self._maps = {
            node.outputs[0]: rules.operand_maps(node) or []
            for node in program.nodes
            if rules.is_fusible(node) and not (on_gpu and _is_host_scalar(node))
        }
        #: The values that must exist as arrays.
        self.arrays = set(program.outputs)
        #: For each value, the larger loops that it is broadcast into, however indirectly.
        self.spreads: dict[Value, set[tuple]] = {}
        self._readers: Counter[Value] = Counter()
        self._broadcast: set[Value] = set()
        for node in reversed(program.nodes):
            self._note_reads(node)
        for node in program.nodes:
            if node.outputs[0] in self._maps:
                self._add(node)

    def is_inlined(self, value: Value) -> bool:
        return value in self.expressions and value not in self.roots

    def _note_reads(self, node: Node) -> None:
        result = node.outputs[0]
        is_view = node.name in rules.VIEWS
        if result not in self._maps or (is_view and result in self.arrays):
            self.arrays.update(node.inputs)
        if result not in self._maps:
            return
        loop = core(rules.loop_shape(node))
        for operand in set(node.inputs):
            self._readers[operand] += self._readers[result] if is_view else 1
            grows = len(core(operand.shape)) < len(loop)
            if grows or (is_view and result in self._broadcast):
                self._broadcast.add(operand)
            spreads = self.spreads.setdefault(operand, set())
            if grows:
                spreads.add(loop)
            elif node.op.kind is not Kind.REDUCTION:
                spreads.update(self.spreads.get(result, ()))

    def _add(self, node: Node) -> None:
        result = node.outputs[0]
        maps = self._maps[result]
        leaves: dict[Leaf, None] = {}
        cost = rules.cost(node.name)
        for operand, axes in dict.fromkeys(zip(node.inputs, maps, strict=True)):
            if self.is_inlined(operand):
                inner = self.expressions[operand]
                leaves.update({(x, rules.composed(at, axes)): None for x, at in inner.leaves})
                cost += inner.cost
            elif operand not in self.literals:
                leaves[operand, axes] = None
        expression = self.expressions[result] = Expression(node, maps, leaves, cost)
        if node.name not in rules.VIEWS and self._is_root(result, expression):
            self.roots[result] = expression

    def _is_root(self, value: Value, expression: Expression) -> bool:
        node, _, leaves, cost = expression
        if value in self.arrays or node.op.kind is Kind.REDUCTION:
            return True
        if cost > _COSTLIEST_EXPRESSION or len(leaves) > _MOST_LEAVES:
            return True
        shared = self._readers[value] > 1
        if not shared and value not in self._broadcast:
            return False
        rank = len(core(value.shape))
        if not rank:
            return cost > _CHEAP_SCALAR
        if not shared:
            return cost > (_CHEAP if value.device is CPU else _CHEAP_ON_GPU)
        return cost > _CHEAP or _count_of_rank(leaves, rank) > 1


def _count_of_rank(leaves: Collection[Leaf], rank: int) -> int:
    return sum(len(axes) == rank for _, axes in leaves)


def _is_host_scalar(node: Node) -> bool:
    """Arithmetic on a learning rate, beside a GPU's work, is not worth a CPU kernel."""
    return all(x.device is CPU and not x.shape for x in (*node.inputs, *node.outputs))
