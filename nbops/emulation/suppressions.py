"""The file of faults to go on from in silence: a kind and a place on each line."""

import fnmatch
import re
from pathlib import Path
from typing import NamedTuple

from nbops.emulator.faults import KINDS
from nbops.runtime.cache.files import read_at_most

_LARGEST_FILE = 1 << 20
_COMMENT = re.compile(r"(?:^|\s)#.*")
_RULE = re.compile(r"(?P<kind>\S+?):?\s+(?P<file>.+?)(?:\s*:\s*(?P<line>\d+))?")


class Suppression(NamedTuple):
    kind: str
    file: str  # a pattern for the last parts of the path
    line: int | None

    def __str__(self) -> str:
        return f"{self.kind} {self.file}" + ("" if self.line is None else f":{self.line}")

    def covers(self, kind: str, file: str, line: int) -> bool:
        path, pattern = (text.replace("\\", "/") for text in (file, self.file))
        patterns = pattern, "*/" + pattern.removeprefix("./")
        is_there = any(fnmatch.fnmatchcase(path, each.replace("[", "[[]")) for each in patterns)
        return is_there and self.kind in ("*", kind) and self.line in (None, line)


def read_suppressions(path: Path) -> list[Suppression]:
    try:
        text = read_at_most(path, _LARGEST_FILE).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as that") from None
    lines = (_COMMENT.sub("", line).strip() for line in text.splitlines())
    return [_parse(line, f"{path}:{number}") for number, line in enumerate(lines, 1) if line]


def _parse(text: str, place: str) -> Suppression:
    if (rule := _RULE.fullmatch(text)) is None:
        raise ValueError(
            f"{place}: expected a kind and a place, as in 'race a.py:12', got {text!r}"
        )
    if (kind := rule["kind"].lower()) not in ("*", *KINDS):
        raise ValueError(f"{place}: the kind must be * or one of {', '.join(KINDS)}, got {kind!r}")
    return Suppression(kind, rule["file"], int(rule["line"]) if rule["line"] else None)
