"""Recognising a residual block by what its ``forward`` does, whatever its class and its names."""

from typing import Any, NamedTuple

from torch import fx, nn

from nbops.interop.torch.calls import ADDS, RELUS

#: The names, within a block, of a convolution and of the batch norm after it.
Pair = tuple[str, str]


class BlockLayout(NamedTuple):
    """A block's layers: ``relu(main(x) + shortcut(x))``, with ReLUs between ``main``'s pairs."""

    main: tuple[Pair, ...]
    shortcut: Pair | None
    main_is_first: bool = True  # in the sum, which gives its memory format to the result

    def pairs(self) -> tuple[Pair, ...]:
        return (*self.main, self.shortcut) if self.shortcut else self.main


Layout = BlockLayout  # models that older releases saved whole name it so


def layout_of(module: nn.Module, written: type) -> BlockLayout | None:
    """The layers of a residual block, or None unless it is one in training and in inference.

    ``written`` is its class before any swap.
    """
    layouts = set()
    for training in (True, False):
        stand_in: Any = object.__new__(written)
        vars(stand_in).update(vars(module), training=training)
        layouts.add(_Reader(stand_in).layout())
    return layouts.pop() if len(layouts) == 1 else None


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call does more than its class's ``forward``."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    hooks = (getattr(module, x) or getattr(nn.modules.module, f"_global{x}") for x in kinds)
    return any(hooks) or "forward" in module.__dict__


def is_plain_pair(block: nn.Module, pair: Pair) -> bool:
    """Whether the kernels can stand for these two layers."""
    conv, norm = map(block.get_submodule, pair)
    return (
        type(conv) is nn.Conv2d
        and conv.bias is None
        and conv.groups == 1
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
        and type(norm) is nn.BatchNorm2d
        and all(part is not None for part in (norm.weight, norm.bias, norm.momentum))
        and norm.track_running_stats
    )


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Looks only into a Sequential, so that no other module's code or hook sees a proxy."""
        return type(module) is not nn.Sequential or is_intercepted(module)


class _NotABlock(Exception):
    """The graph is not that of a plain residual block."""


class _Reader:
    """Walks a block's graph from its result back to its input."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._seen: set[fx.Node] = set()

    def layout(self) -> BlockLayout | None:
        try:
            graph = _Tracer().trace(self._block)
        except Exception:  # fx refuses code in many ways, and none of it is a plain block
            return None
        try:
            add = self._operand(self._relu(self._operand(graph.output_node())))
            if add.target not in ADDS or len(add.args) != 2 or add.kwargs:
                return None
            chains = [self._chain(self._skip_identities(branch)) for branch in add.args]
        except _NotABlock:
            return None
        shortcut, main = sorted(chains, key=len)
        is_whole = len(self._seen) + 1 == len(graph.nodes)
        if not is_whole or len(main) < 2 or len(shortcut) > 1:
            return None
        return BlockLayout(tuple(main), shortcut[0] if shortcut else None, main is chains[0])

    def _chain(self, node: fx.Node) -> list[Pair]:
        pairs: list[Pair] = []
        while node.op != "placeholder":
            norm = self._operand(self._relu(node)) if pairs else node
            conv = self._operand(norm)
            pair = conv.target, norm.target
            if not (conv.op == norm.op == "call_module" and is_plain_pair(self._block, pair)):
                raise _NotABlock
            pairs.insert(0, pair)
            node = self._operand(conv)
        return pairs

    def _module(self, node: fx.Node) -> nn.Module | None:
        return self._block.get_submodule(node.target) if node.op == "call_module" else None

    def _relu(self, node: fx.Node) -> fx.Node:
        module = self._module(node)
        if not (node.target in RELUS if module is None else type(module) is nn.ReLU):
            raise _NotABlock
        return node

    def _operand(self, node: fx.Node) -> fx.Node:
        if len(node.args) != 1:
            raise _NotABlock
        return self._skip_identities(node.args[0])

    def _skip_identities(self, node: object) -> fx.Node:
        while isinstance(node, fx.Node):
            self._seen.add(node)
            if type(self._module(node)) is not nn.Identity:
                return node
            node = node.args[0] if node.args else None
        raise _NotABlock
