"""The faults of an emulated run. All its processes append to one file, a line for each launch."""

import json
import os
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from nbops.emulation.suppressions import Suppression

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Fault:
    """All faults of one kind at one line. The kernel, message and test are those of the first."""

    kind: str
    file: str
    line: int
    kernel: str
    message: str
    test: str | None
    suppressed: bool
    count: int = 1  # of launches

    @property
    def key(self) -> tuple[str, str, int]:
        return self.kind, self.file, self.line

    def __str__(self) -> str:
        nearby = os.path.relpath(self.file) if os.path.isabs(self.file) else self.file
        rule = Suppression(self.kind, self.file if nearby.startswith("..") else nearby, self.line)
        first = f", first in {self.test}" if self.test else ""
        notes = f"in {_counted(self.count, 'launch', 'launches')}{first}\nto suppress: {rule}"
        return f"{self.kind}: {self.message}\n{textwrap.indent(notes, '  ')}"


class FaultLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._described: set[tuple[str, str, int]] = set()

    def add_launch(self, faults: Collection[Fault]) -> None:
        """At once, as a process may end without warning. One short write is not interleaved."""
        entries = [
            asdict(replace(fault, message="") if fault.key in self._described else fault)
            for fault in faults
        ]
        self._described.update(fault.key for fault in faults)
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps(entries).encode() + b"\n")

    def read(self) -> tuple[int, list[Fault]]:
        """The number of launches, and each distinct fault."""
        launches, distinct = 0, dict[tuple[str, str, int], Fault]()
        with self._path.open("rb") as file:
            for line in filter(lambda line: line.endswith(b"\n"), file):
                launches += 1
                for fault in (Fault(**entry) for entry in json.loads(line)):
                    if first := distinct.get(fault.key):
                        fault = replace(first, count=first.count + 1, suppressed=fault.suppressed)
                    distinct[fault.key] = fault
        return launches, list(distinct.values())


def summary(arch: str, launches: int, faults: Sequence[Fault]) -> str:
    suppressed = sum(fault.suppressed for fault in faults)
    found = _counted(len(faults) - suppressed, "fault", "faults")
    found += f", and {suppressed} suppressed" * bool(suppressed)
    return f"{_counted(launches, 'launch', 'launches')} on an emulated {arch}: {found}"


def as_json(arch: str, launches: int, faults: Sequence[Fault]) -> bytes:
    report = {"format": FORMAT_VERSION, "arch": arch, "launches": launches}
    return json.dumps(report | {"faults": list(map(asdict, faults))}, indent=1).encode() + b"\n"


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}" if count else f"no {several}"
