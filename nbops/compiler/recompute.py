"""Rematerialisation: choosing forward values that the backward computes again instead of saving."""

from collections.abc import Sequence
from typing import NamedTuple

from nbops.compiler.fusion import rules
from nbops.ir import Kind, Node, Value

_COSTLIEST = 64
_MOST_ARRAYS = 2  # saving a value costs a write and a read, so reading two others breaks even


class _Recipe(NamedTuple):
    cost: int
    sources: frozenset[Value]


def recomputed(forward: Sequence[Node], kept: set[Value], read: set[Value]) -> list[Node]:
    """Pick the forward nodes to run again. No choice saves more large arrays than it spares."""
    cheap = [node for node in forward if _is_cheap_kind(node)]
    inside = set(map(id, cheap))
    stored = kept | {
        value
        for node in forward
        if id(node) not in inside and node.op.kind is not Kind.REDUCTION
        for value in node.inputs
    }
    for node in reversed(cheap):
        if node.name in rules.VIEWS and node.outputs[0] in stored:
            stored.update(node.inputs)
    recipes: dict[Value, _Recipe] = {}
    for node in cheap:
        value = node.outputs[0]
        parts = [recipes.get(x, _Recipe(0, frozenset([x]))) for x in set(node.inputs)]
        cost = rules.cost(node.name) + sum(part.cost for part in parts)
        sources = frozenset().union(*(part.sources for part in parts))
        rank = len(rules.core(value.shape))
        large = [x for x in sources if len(rules.core(x.shape)) >= max(rank, 1)]
        unsaved = [x for x in large if x not in kept and x not in read]
        pays = cost <= _COSTLIEST and len(large) <= _MOST_ARRAYS and len(unsaved) <= 1
        if node.name in rules.VIEWS or (pays and value not in stored):
            recipes[value] = _Recipe(cost, sources)
    return [node for node in cheap if node.outputs[0] in recipes]


def _is_cheap_kind(node: Node) -> bool:
    return node.op.kind is not Kind.REDUCTION and rules.is_fusible(node)
