"""The one table of settings, read from the environment at import and changed from Python."""

import difflib
import math
import operator
import os
import re
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from nbops.errors import NbopsWarning

__all__ = ["flags_guard", "get_flags", "set_flags"]

_PREFIX = "FLAGS_"
_TRUE = ("y", "yes", "t", "true", "on", "1")
_FALSE = ("n", "no", "f", "false", "off", "0")


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    """The end of an error message that offers the nearest known name, or nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f"; did you mean {by_lower_case[matches[0]]!r}?" if matches else ""


def parse_op_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Bare op names from a sequence, or from a string split on ``;`` or ``,``."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        names = [names]
    bare: list[str] = []
    for entry in names:
        if not isinstance(entry, str):
            raise TypeError(f"expected op names as strings, got {entry!r}")
        bare += [part.strip().removeprefix("pd_op.") for part in re.split("[;,]", entry)]
    return tuple(dict.fromkeys(name for name in bare if name))


def _switch(given: Any) -> bool:
    spelling = str(given).strip().lower()
    if spelling not in _TRUE + _FALSE:
        raise ValueError(f"expected true or false, got {given!r}")
    return spelling in _TRUE


def _path(given: Any) -> str:
    return os.fsdecode(given)


def _seconds(given: Any) -> float:
    seconds = float(given)
    if isinstance(given, bool) or not 0 <= seconds < math.inf:
        raise ValueError(f"expected a number of seconds, 0 or more, got {given!r}")
    return seconds


def _count(given: Any) -> int:
    count = int(given) if isinstance(given, str) else operator.index(given)
    if isinstance(given, bool) or count < 0:
        raise ValueError(f"expected a whole number, 0 or more, got {given!r}")
    return count


class _Flag(NamedTuple):
    parse: Callable[[Any], Any]
    default: Any


# The environment is applied in this order, so a specific prim switch beats prim_all.
_TABLE = {
    "prim_all": _Flag(_switch, False),
    "prim_forward": _Flag(_switch, False),
    "prim_backward": _Flag(_switch, False),
    "prim_forward_blacklist": _Flag(parse_op_names, ()),
    "prim_backward_blacklist": _Flag(parse_op_names, ()),
    "prim_check_ops": _Flag(_switch, False),
    "cinn_check_jit_instruction_shape": _Flag(_switch, False),
    "enable_blaslt_global_search": _Flag(_switch, False),
    "cublaslt_device_best_config": _Flag(_path, ""),
    "search_budget": _Flag(_seconds, 10.0),
    "cache_dir": _Flag(_path, ""),
    "num_threads": _Flag(_count, 0),
    "allow_tf32": _Flag(_switch, False),
    "allow_winograd": _Flag(_switch, True),
}

_values = {name: flag.default for name, flag in _TABLE.items()}
_generation = 0
_lock = threading.RLock()
# Blacklists from the environment are checked when first read, after the user has defined their ops.
_unchecked_blacklists: set[str] = set()

#: The names of the registered ops. The package root sets it, as the registry is a higher layer.
known_ops: Callable[[], Collection[str]] = tuple

#: A flag's current value by its bare name, unchecked and cheap enough for a hot path.
value: Callable[[str], Any] = _values.__getitem__


def generation() -> int:
    """A number that changes whenever any flag does, for caches to compare."""
    return _generation


def blacklist(name: str) -> tuple[str, ...]:
    """The op names in a blacklist flag, with one warning about a misspelt variable."""
    if name in _unchecked_blacklists:
        _unchecked_blacklists.discard(name)
        for fault in _blacklist_faults(name, _values[name]):
            warnings.warn(f"{_PREFIX}{name}: {fault}", NbopsWarning, stacklevel=2)
    return _values[name]


def _blacklist_faults(flag: str, names: Iterable[str]) -> Iterator[str]:
    backward = flag == "prim_backward_blacklist"
    known = known_ops()
    allowed = [name for name in known if name.endswith("_grad") == backward]
    for name in names:
        if name in allowed:
            continue
        if name not in known:
            yield f"there is no op {name!r}{did_you_mean(name, allowed)}"
        elif backward:
            yield f"{name!r} is a forward op{did_you_mean(name + '_grad', allowed, cutoff=1.0)}"
        else:
            yield f"{name!r} is a backward op, for {_PREFIX}prim_backward_blacklist"


def _bare(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a flag's name is a string, got {name!r}")
    bare = name.removeprefix(_PREFIX)
    if bare not in _TABLE:
        hint = did_you_mean(_PREFIX + bare, (_PREFIX + known for known in _TABLE), cutoff=0.65)
        raise ValueError(f"there is no flag {name!r}{hint}")
    return bare


def _parse(name: str, given: Any) -> dict[str, Any]:
    """What writing one flag stores: prim_all stands for both switches."""
    try:
        parsed = _TABLE[name].parse(given)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{_PREFIX}{name}: {error}") from None
    if name == "prim_all":
        return {"prim_forward": parsed, "prim_backward": parsed}
    return {name: parsed}


def _parse_all(flags: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(flags, Mapping):
        raise TypeError(f"expected a dict of flags and values, got {type(flags).__name__}")
    updates: dict[str, Any] = {}
    for name, given in flags.items():
        updates |= _parse(_bare(name), given)
    for name, parsed in updates.items():
        if name.endswith("_blacklist") and parsed:
            for fault in _blacklist_faults(name, parsed):
                raise ValueError(f"{_PREFIX}{name}: {fault}")
    return updates


def _store(updates: dict[str, Any]) -> dict[str, Any]:
    """Write parsed values, and return the ones they replace."""
    global _generation
    with _lock:
        previous = {name: _values[name] for name in updates}
        _values.update(updates)
        _values["prim_all"] = _values["prim_forward"] and _values["prim_backward"]
        if previous != updates:
            _generation += 1
    return previous


def set_flags(flags: Mapping[str, Any]) -> None:
    """Set flags, in the order given. If any name or value is bad, none is set."""
    _store(_parse_all(flags))


def get_flags(names: str | Iterable[str] | None = None) -> dict[str, Any]:
    """The values of one flag, several, or all of them, keyed as asked."""
    if names is None:
        names = [_PREFIX + name for name in _TABLE]
    elif isinstance(names, str):
        names = [names]
    bare = {name: _bare(name) for name in names}
    return {
        name: blacklist(key) if key.endswith("_blacklist") else _values[key]
        for name, key in bare.items()
    }


@contextmanager
def flags_guard(flags: Mapping[str, Any]) -> Iterator[None]:
    """Set flags for a ``with`` block, and put them back however it ends. All threads see them."""
    previous = _store(_parse_all(flags))
    try:
        yield
    finally:
        _store(previous)


def _read_environment(environment: Mapping[str, str]) -> None:
    variables = [_PREFIX + name for name in _TABLE]
    for name, variable in zip(_TABLE, variables, strict=True):
        text = environment.get(variable, "")
        if not text.strip():
            continue
        try:
            _store(_parse(name, text))
        except ValueError as error:
            warnings.warn(f"{error}; the variable is ignored", NbopsWarning, stacklevel=2)
        if name.endswith("_blacklist"):
            _unchecked_blacklists.add(name)

    # Paddle and gflags share the prefix, so only a near miss is taken for a slip.
    bare_names = {name: _PREFIX + name for name in _TABLE}
    for variable in environment:
        if variable.upper().startswith(_PREFIX) and variable not in variables:
            near = difflib.get_close_matches(variable[len(_PREFIX) :].lower(), bare_names, 1, 0.8)
            if near:
                message = f"there is no flag {variable!r}; did you mean {bare_names[near[0]]!r}?"
                warnings.warn(message, NbopsWarning, stacklevel=2)


_read_environment(os.environ)
