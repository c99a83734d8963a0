"""What a block's ``forward`` depends on, read from its bytecode.

A trace shows one path through it. That path stands for later calls only if the code names nothing
but the block's layers and plain settings, and stores nothing.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

from torch import nn

from nbops.interop.torch.calls import ADDS, RELUS

_HARMLESS = (*RELUS, *ADDS, super, len, range, zip, enumerate, isinstance)
_OF_TORCH = ("nn", "functional", "relu", "relu_", "add", "add_", "Identity")
_STORES = ("ATTR", "GLOBAL", "SUBSCR", "SLICE", "NAME", "FROM")
_PLAIN = (type(None), bool, int, float, str)


def settings_of(block: nn.Module, written: type) -> tuple[str, ...] | None:
    """The attributes that decide the path, or None if anything else might."""
    settings, seen, waiting = set(), {"training", *block._modules}, ["forward"]
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        classes = (each for each in written.__mro__ if each is not nn.Module)
        owners = (vars(block), *map(vars, classes))
        values = [owner[name] for owner in owners if name in owner]
        if not values and name not in _OF_TORCH:
            return None
        for value in values:
            if type(value) in _PLAIN or _is_harmless(value):
                settings.add(name)
            elif isinstance(value, FunctionType) and (names := _attributes(value)) is not None:
                waiting += names
            else:
                return None
    return tuple(sorted(settings))


def _attributes(function: FunctionType) -> list[str] | None:
    """Those that it loads, or None if it reaches further."""
    names, scope = [], {**function.__builtins__, **function.__globals__}
    if set(function.__code__.co_freevars) - {"__class__"} or any(function.__defaults__ or ()):
        return None
    for instruction in _instructions(function.__code__):
        verb, _, what = instruction.opname.partition("_")
        if verb in ("STORE", "DELETE", "IMPORT") and what in _STORES:
            return None
        if what == "GLOBAL" and not _is_harmless(scope.get(instruction.argval)):
            return None
        if what in ("ATTR", "METHOD", "SUPER_ATTR"):
            names.append(instruction.argval)
    return names


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _is_harmless(value: object) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] == "torch"
    is_layer_class = isinstance(value, type) and issubclass(value, nn.Module)  # for super
    return is_layer_class or any(value is each for each in _HARMLESS)
