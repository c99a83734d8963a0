"""Pytrees: nested lists, tuples and dicts, split into their leaves and a hashable structure."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any


class Tree:
    """The structure of a nest. This base class is a single leaf."""

    def build(self, leaves: Iterable[Any]) -> Any:
        """The nest with these leaves."""
        return self._take(iter(leaves))

    def leaves_of(self, nest: Any, path: str = "") -> list[Any]:
        """The leaves of another nest of this structure. The order of a dict's keys is free."""
        return [nest]

    def paths(self, path: str = "") -> list[str]:
        """How to reach each leaf, such as ``[0]['w']``."""
        return [path]

    def _take(self, leaves: Iterator[Any]) -> Any:
        return next(leaves)


LEAF = Tree()


@dataclass(frozen=True)
class Static(Tree):
    """Something that is not a leaf and is part of the structure, such as an int or a string."""

    kind: type  # or 1 and True would be the same
    content: Any

    def leaves_of(self, nest: Any, path: str = "") -> list[Any]:
        if nest is not self.content and (type(nest) is not self.kind or nest != self.content):
            raise TypeError(f"{path} should be {self.content!r}, got {nest!r}")
        return []

    def paths(self, path: str = "") -> list[str]:
        return []

    def _take(self, leaves: Iterator[Any]) -> Any:
        return self.content


@dataclass(frozen=True)
class Branch(Tree):
    """A list, a tuple or a dict."""

    kind: type
    keys: tuple[Any, ...] | None  # None for a list or a tuple
    children: tuple[Tree, ...]

    def leaves_of(self, nest: Any, path: str = "") -> list[Any]:
        if self.keys is None:
            if not isinstance(nest, list | tuple) or len(nest) != len(self.children):
                raise TypeError(f"{path} should be a sequence of {len(self.children)}")
        elif not isinstance(nest, dict) or nest.keys() != set(self.keys):
            raise TypeError(f"{path} should be a dict with the keys {list(self.keys)}")
        return [
            leaf
            for key, child in self._items()
            for leaf in child.leaves_of(nest[key], f"{path}[{key!r}]")
        ]

    def paths(self, path: str = "") -> list[str]:
        return [found for key, child in self._items() for found in child.paths(f"{path}[{key!r}]")]

    def _items(self) -> Iterable[tuple[Any, Tree]]:
        return zip(self.keys or range(len(self.children)), self.children, strict=True)

    def _take(self, leaves: Iterator[Any]) -> Any:
        parts = [child._take(leaves) for child in self.children]
        if self.keys is not None:
            return self.kind(zip(self.keys, parts, strict=True))
        return self.kind(*parts) if hasattr(self.kind, "_fields") else self.kind(parts)


def flatten(nest: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Tree]:
    leaves: list[Any] = []
    return leaves, _split(nest, is_leaf, leaves)


def _split(nest: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Tree:
    kind = type(nest)
    if isinstance(nest, dict):
        children = tuple([_split(part, is_leaf, leaves) for part in nest.values()])
        return Branch(kind if kind is OrderedDict else dict, tuple(nest), children)
    if isinstance(nest, list | tuple):
        return Branch(kind, None, tuple([_split(part, is_leaf, leaves) for part in nest]))
    if is_leaf(nest):
        leaves.append(nest)
        return LEAF
    return Static(kind, nest)


def sequence(count: int) -> Tree:
    """The structure of a flat tuple."""
    return Branch(tuple, None, (LEAF,) * count)
