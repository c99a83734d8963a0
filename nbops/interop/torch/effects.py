"""Side effects in Dynamo's graph: writes to tensors, and changes of mode such as ``no_grad``.

A fused op reads its operands later, or earlier, than the ops that it stands for, and saves them.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from nbops.interop.torch.calls import arguments, example_of, is_call, name_of

_AUGMENTED = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_WRITING_OPERATORS = (operator.setitem, *(getattr(operator, f"i{x}") for x in _AUGMENTED.split()))
_DATA = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, tuple)
_LIBRARIES = ("torch", "_operator", "builtins", "math")  # whose names say what writes


class Effects:
    """Making this also renames: after ``x.relu_()``, the graph reads that node, and not ``x``."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self.position = {node: index for index, node in enumerate(module.graph.nodes)}
        #: A number that is the same for nodes with no change of mode between them.
        self.mode: dict[fx.Node, int] = {}
        self._writers: dict[Any, list[fx.Node]] = defaultdict(list)  # by storage
        changes = 0
        for node in module.graph.nodes:
            for storage in self._written(node):
                self._writers[storage].append(node)
            if (target := target_of(node)) and example_of(node) is example_of(target) is not None:
                self._rename(target, node)
            changes += _changes_mode(node)
            self.mode[node] = changes

    def later_writers(self, node: Any) -> list[fx.Node]:
        """The nodes that write to a tensor, or to a view of it, once it has been made."""
        writers = self._writers.get(_storage(node), [])
        return [writer for writer in writers if self.position[writer] > self.position[node]]

    def is_temporary(self, node: fx.Node) -> bool:
        """Whether it has one reader, and no other tensor could show a write to it."""
        while len(node.users) == 1 and is_call(node):
            viewed = [x for x in node.all_input_nodes if _storage(x) in (None, _storage(node))]
            if not viewed:
                return True
            if viewed != [target_of(node)]:
                break
            (node,) = viewed
        return False

    def _rename(self, old: fx.Node, new: fx.Node) -> None:
        old.replace_all_uses_with(new, lambda user: self.position[user] > self.position[new])

    def _written(self, node: fx.Node) -> set[Any]:
        if not is_call(node):
            return set()
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            bodies = subgraphs(self._module, node)
            return {storage for body in bodies for storage in Effects(body)._writers}
        written: list[fx.Node] = []
        if node.op == "call_function" and not _is_named_by_convention(node.target):
            written = node.all_input_nodes
        elif _is_in_place(node):
            fx.map_arg(node.args[:1] or node.kwargs, written.append)
        else:
            fx.map_arg(node.kwargs.get("out"), written.append)
        return set(map(_storage, written)) - {None}


def subgraphs(module: fx.GraphModule, node: fx.Node) -> list[fx.GraphModule]:
    """Those that a node runs, as a checkpoint or a ``cond`` does."""
    named = (x.target for x in node.all_input_nodes if x.op == "get_attr")
    found = (operator.attrgetter(name)(module) for name in named)
    return [each for each in found if isinstance(each, fx.GraphModule)]


def target_of(node: fx.Node) -> fx.Node | None:
    """The operand that an in-place op writes to."""
    target = arguments(node).get("input") if is_call(node) and _is_in_place(node) else None
    return target if isinstance(target, fx.Node) else None


def _is_in_place(node: fx.Node) -> bool:
    name = name_of(node)
    if node.target in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        return True
    return name.startswith(("__i", "__set")) or bool(arguments(node).get("inplace"))


def _is_named_by_convention(function: Any) -> bool:
    is_custom = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    library = (getattr(function, "__module__", None) or "").partition(".")[0]
    return not is_custom and library in _LIBRARIES


def _changes_mode(node: fx.Node) -> bool:
    """Such as autocast, gradients or the stream. Those calls take no tensor, and give none."""
    if node.op != "call_function":
        return False
    values = (each.meta.get("example_value") for each in (node, *node.all_input_nodes))
    return not any(isinstance(value, _DATA) for value in values)


def _storage(node: Any) -> Any:
    example = example_of(node)
    return None if example is None else example.untyped_storage()
