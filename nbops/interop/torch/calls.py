"""What a node of Dynamo's graph calls, however it is spelled, and on what."""

import inspect
import operator
import re
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.nn import functional

RELUS = (torch.relu, torch.relu_, functional.relu, "relu", "relu_")
ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")

_STATISTICS = "running_mean running_var"
# The parameters of PyTorch's built-in functions, which have no signatures.
_PARAMETERS = {
    torch.conv2d: "input weight bias stride padding dilation groups",
    torch.batch_norm: f"input weight bias {_STATISTICS} training momentum eps cudnn_enabled",
    functional.hardtanh_: "input min_val max_val",
}
_DEFAULTS = {torch.conv2d: {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}}


def is_call(node: fx.Node) -> bool:
    return node.op in ("call_function", "call_method")


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def arguments(node: fx.Node) -> dict[str, Any]:
    """By name, with the defaults. Those of an unknown built-in are ``input`` and ``other``."""
    if inspect.isfunction(node.target) and node.target.__module__ == functional.__name__:
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        return bound.arguments
    names = _PARAMETERS.get(node.target, "input other").split()
    return {
        **_DEFAULTS.get(node.target, {}),
        **dict(zip(names, node.args, strict=False)),
        **node.kwargs,
    }


def kind_of(node: fx.Node) -> str | None:
    """The name of our op for the same, if it is one that a chain is made of."""
    if not is_call(node):
        return None
    if node.target is torch.conv2d:
        return "conv2d"
    if node.target in (functional.batch_norm, torch.batch_norm):
        return "batch_norm"
    if node.target in (functional.hardtanh, functional.hardtanh_):
        bounds = [arguments(node).get(name) for name in ("min_val", "max_val")]
        return "relu6" if bounds == [0, 6] else None
    if node.target in ADDS:
        given = arguments(node)
        is_plain = given.pop("alpha", 1) == 1 and len(node.args) <= 2 and len(given) == 2
        return "add" if is_plain else None
    return "relu" if node.target in RELUS else "relu6" if node.target is functional.relu6 else None


def reads_only_a_shape(node: fx.Node) -> bool:
    is_attribute = node.target is getattr and node.args[1] == "shape"
    return is_attribute or (node.op == "call_method" and node.target in ("size", "numel"))


def example_of(node: Any) -> Any:
    """The fake tensor that Dynamo traced with, or None if the node is no ordinary tensor."""
    example: Any = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    is_plain = example.__class__ is FakeTensor and example.layout == torch.strided
    return example if is_plain else None


def layer_of(node: fx.Node) -> str:
    """The layer's name in its model, or else the line that made the call."""
    if stack := node.meta.get("nn_module_stack"):
        path = re.sub(r"\._modules\['(.*?)'\]|\[(\d+)\]", r".\1\2", list(stack.values())[-1][0])
        if name := re.sub(r"^\w\['\w+'\](\._orig_mod)?|^fn\b", "", path).lstrip("."):
            return name
    lines = re.findall(r'File "(.*)", (line \d+)', node.meta.get("stack_trace") or "")
    return f"{name_of(node)} at {', '.join(lines[-1])}" if lines else node.name
