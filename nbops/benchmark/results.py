"""Benchmark results, and saving and loading them as JSON."""

import dataclasses
import datetime
import json
import math
import reprlib
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from nbops.benchmark.steadiness import was_busy
from nbops.runtime.cache.files import parse_json, read_at_most, write_atomically
from nbops.runtime.timer import Timing

FORMAT = 1
OURS = "nbops"  # the contender that the others are compared with

Record = TypeVar("Record")

_LARGEST_FILE = 16 << 20
_MOST_ROWS = 2000  # every suite together has a few hundred
# So that no rate or ratio of a loaded file overflows.
_SHORTEST_TIME, _LARGEST_NUMBER = 1e-100, 1e100


@dataclass
class Row:
    """One case. Timings and relative L2 errors are by contender; facts are further columns."""

    case: str = ""
    flops: int = 0
    bytes: int = 0  # each input read once and each output written once
    timings: dict[str, Timing] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)  # a summary line, then any detail

    def speedup(self, peer: str) -> float:
        """The peer's time over ours: above 1, nbops is faster."""
        return self.timings[peer].seconds / self.timings[OURS].seconds


@dataclass
class Table:
    """One suite's rows on one device."""

    suite: str
    title: str
    device: str
    dtype: str
    rows: list[Row] = field(default_factory=list)

    @property
    def timed_rows(self) -> list[Row]:
        return [row for row in self.rows if OURS in row.timings]

    @property
    def peers(self) -> list[str]:
        names = (name for row in self.timed_rows for name in row.timings if name != OURS)
        return list(dict.fromkeys(names))


@dataclass(frozen=True)
class Limits:
    """The best rates that anything reached in the ``limits`` and ``gemm`` suites."""

    flops: float
    bytes_per_second: float

    def floor(self, row: Row) -> float:
        """The seconds that the row's arithmetic or its traffic must take, whichever is more."""
        return max(row.flops / self.flops, row.bytes / self.bytes_per_second)


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@dataclass
class Results:
    """The tables of one run, with its hardware and tool versions."""

    environment: dict[str, Any]
    tables: list[Table] = field(default_factory=list)
    created: str = field(default_factory=_now)

    @property
    def failed_rows(self) -> list[Row]:
        return [row for table in self.tables for row in table.rows if row.failures]

    @property
    def was_busy(self) -> bool:
        return any(was_busy(row.timings.values()) for table in self.tables for row in table.rows)

    def limits(self, device: str) -> Limits | None:
        tables = [t for t in self.tables if t.suite in ("limits", "gemm") and t.device == device]
        timed = [(row, t.seconds) for x in tables for row in x.rows for t in row.timings.values()]
        flops = [row.flops / seconds for row, seconds in timed if row.flops]
        traffic = [row.bytes / seconds for row, seconds in timed if not row.flops]
        return Limits(max(flops), max(traffic)) if flops and traffic else None

    def save(self, path: Path) -> None:
        document = {"format": FORMAT, **dataclasses.asdict(self)}
        for table in document["tables"]:
            for row in table["rows"]:
                row["timings"] = {name: t._asdict() for name, t in row["timings"].items()}
                # JSON has no NaN. The row's failures say what the error was.
                row["errors"] = {name: e for name, e in row["errors"].items() if math.isfinite(e)}
        write_atomically(path, (json.dumps(document, indent=1) + "\n").encode())

    @classmethod
    def load(cls, path: Path) -> "Results":
        data = read_at_most(path, _LARGEST_FILE)
        try:
            document = parse_json(data)
            if document["format"] == FORMAT:
                tables = [_table(**table) for table in document["tables"]]
                if sum(1 + len(table.rows) for table in tables) > _MOST_ROWS:
                    raise ValueError(f"it has over {_MOST_ROWS} rows")
                return _checked(
                    cls(_environment(document["environment"]), tables, document["created"])
                )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"{path} is not a file from nbops bench --json ({cause})") from error
        found = reprlib.repr(document["format"])
        raise ValueError(f"{path} has format {found}; this nbops reads {FORMAT}")


def _environment(environment: dict[str, Any]) -> dict[str, Any]:
    _require(environment.get("versions", {}), dict[str, str], "versions")
    _require(environment.get("gpu", {"name": ""})["name"], str, "gpu")
    return environment


def _table(rows: list[dict[str, Any]], **heading: str) -> Table:
    return _checked(Table(**heading, rows=[_row(**row) for row in rows]))


def _row(timings: dict[str, dict[str, Any]], **rest: Any) -> Row:
    parsed = {name: _checked(Timing(**timing)) for name, timing in timings.items()}
    if not all(timing.seconds > _SHORTEST_TIME for timing in parsed.values()):
        raise ValueError(f"a time must be positive and finite, got {timings}")
    row = _checked(Row(timings=parsed, **rest))
    if not all(row.failures):
        raise ValueError("a failure must have a summary")
    return row


def _checked(record: Record) -> Record:
    for name, annotation in type(record).__annotations__.items():
        _require(getattr(record, name), annotation, name)
    return record


def _require(value: Any, annotation: Any, name: str) -> None:
    kind = typing.get_origin(annotation) or annotation
    if kind in (int, float):
        most = math.inf if name == "errors" else _LARGEST_NUMBER
        fits = isinstance(value, int | float) and 0 <= value < most
    else:
        fits = kind is Any or isinstance(value, kind)
    if not fits:
        raise ValueError(f"{name} cannot be {reprlib.repr(value)}")
    if kind in (list, dict):
        for member in value.values() if kind is dict else value:
            _require(member, typing.get_args(annotation)[-1], name)
