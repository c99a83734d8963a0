"""Recognising a residual block by what its ``forward`` does, whatever its class and its names."""

import operator
from typing import NamedTuple

import torch
from torch import fx, nn

#: The names, within a block, of a convolution and of the batch norm after it.
Pair = tuple[str, str]

_RELUS = (torch.relu, torch.relu_, nn.functional.relu, "relu", "relu_")
_ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")


class Layout(NamedTuple):
    """``relu(main(x) + shortcut(x))``, with a ReLU between the pairs of ``main``."""

    main: tuple[Pair, ...]
    shortcut: Pair | None


def layout_of(module: nn.Module) -> Layout | None:
    """None unless the module is exactly such a block, in training and in inference."""
    if not any(isinstance(child, nn.Conv2d) for child in module.children()):
        return None
    was_training, layouts = module.training, set()
    try:
        for module.training in (True, False):
            layouts.add(_Reader(module).layout())
    finally:
        module.training = was_training
    return layouts.pop() if len(layouts) == 1 else None


def has_hooks(module: nn.Module) -> bool:
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, kind) for kind in kinds)


def is_plain_conv(conv: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and conv.bias is None
        and conv.groups == 1
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
    )


def is_plain_norm(norm: nn.Module) -> bool:
    return (
        type(norm) is nn.BatchNorm2d
        and None not in (norm.weight, norm.bias, norm.momentum)
        and norm.track_running_stats
    )


class _Mismatch(Exception):
    pass


class _Reader:
    """Walks a block's graph from its result back to its input."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._seen: set[fx.Node] = set()

    def layout(self) -> Layout | None:
        try:
            graph = fx.Tracer().trace(self._block)
        except Exception:  # fx refuses code in many ways, and none of it is a plain block
            return None
        try:
            add = self._operand(self._relu(self._operand(graph.output_node())))
            if add.target not in _ADDS or len(add.args) != 2 or add.kwargs:
                return None
            chains = [self._chain(self._skip_identities(branch)) for branch in add.args]
        except _Mismatch:
            return None
        shortcut, main = sorted(chains, key=len)
        is_whole = len(self._seen) + 1 == len(graph.nodes)
        if not is_whole or len(main) < 2 or len(shortcut) > 1:
            return None
        return Layout(tuple(main), shortcut[0] if shortcut else None)

    def _chain(self, node: fx.Node) -> list[Pair]:
        pairs: list[Pair] = []
        while node.op != "placeholder":
            norm = self._operand(self._relu(node)) if pairs else node
            conv = self._operand(norm)
            if not (is_plain_norm(self._module(norm)) and is_plain_conv(self._module(conv))):
                raise _Mismatch
            pairs.insert(0, (conv.target, norm.target))
            node = self._operand(conv)
        return pairs

    def _module(self, node: fx.Node) -> nn.Module | None:
        return self._block.get_submodule(node.target) if node.op == "call_module" else None

    def _relu(self, node: fx.Node) -> fx.Node:
        module = self._module(node)
        if not (node.target in _RELUS if module is None else type(module) is nn.ReLU):
            raise _Mismatch
        return node

    def _operand(self, node: fx.Node) -> fx.Node:
        if len(node.args) != 1:
            raise _Mismatch
        return self._skip_identities(node.args[0])

    def _skip_identities(self, node: object) -> fx.Node:
        while isinstance(node, fx.Node):
            self._seen.add(node)
            if type(self._module(node)) is not nn.Identity:
                return node
            node = node.args[0] if node.args else None
        raise _Mismatch
