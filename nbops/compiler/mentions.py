"""Bytecode analysis: the globals, cells and attributes that a function reads.

A pattern that is not recognised counts as reading everything, so a new Python can only make this
less precise.
"""

import dis
import enum
import functools
import types
from collections.abc import Sequence
from typing import NamedTuple

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELLS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_REFLECTION = ("getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple")


class Part(enum.Enum):
    """How much of a value is read, unless it is one item."""

    ALL, SIZE, NOTHING = range(3)


_PART_BY_ATTRIBUTE = dict.fromkeys(("shape", "ndim", "size", "dtype"), Part.SIZE)
_PART_BY_ATTRIBUTE["append"] = Part.NOTHING


class Mention(NamedTuple):
    kind: str  # "global", "cell", "attribute", "any attribute" or "module"
    name: str
    part: Part | int | str = Part.ALL  # or the key of the one item that is read
    owner: str | None = None  # for an attribute of a global, that global


@functools.lru_cache(4096)
def mentions(code: types.CodeType) -> frozenset[Mention]:
    """List what a code object reads, with the functions nested in it."""
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    found = {mention for each in inner for mention in mentions(each)}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            found.add(Mention("module", "." * steps[at - 2].argval + step.argval))
        elif step.opname == "MATCH_CLASS" or step.argval in _REFLECTION:
            found.add(Mention("any attribute", ""))
        elif step.opname in _ATTRIBUTES:
            owner = steps[at - 1].argval if steps[at - 1].opname in _GLOBALS else None
            found.add(Mention("attribute", step.argval, _part(steps, at), owner))
        elif step.opname in _GLOBALS + _CELLS:
            kind = "global" if step.opname in _GLOBALS else "cell"
            found.add(Mention(kind, step.argval, _part(steps, at)))
    return frozenset(found)


def _part(steps: Sequence[dis.Instruction], at: int) -> Part | int | str:
    """What becomes of the value that a step loads. Counting and logging read nothing of it."""
    first, second = steps[at + 1], steps[min(at + 2, len(steps) - 1)]
    if first.opname in _ATTRIBUTES:
        return _PART_BY_ATTRIBUTE.get(first.argval, Part.ALL)
    if first.opname in _CONSTANTS:
        if second.argrepr == "+=" or (second.opname, second.arg) == ("COPY", 2):
            return Part.NOTHING  # n += 1, or counts["key"] += 1
        is_item = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
        return first.argval if is_item and isinstance(first.argval, int | str) else Part.ALL
    while steps[at].opname in _ATTRIBUTES:
        at -= 1
    is_measured = steps[at - 1].opname in _GLOBALS and steps[at - 1].argval == "len"
    return Part.SIZE if is_measured and first.opname in ("PRECALL", "CALL") else Part.ALL
