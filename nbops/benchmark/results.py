"""What a run found, and its JSON file."""

import dataclasses
import datetime
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbops.runtime.store import write_atomically
from nbops.runtime.timer import Timing

FORMAT = 1
OURS = "nbops"  # the contender that the others are compared with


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


@dataclass
class Table:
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
    """The best rates that anything reached in the ``limits`` suite."""

    flops: float
    bytes_per_second: float

    def floor(self, row: Row) -> float:
        """The seconds that the row's arithmetic or its traffic must take, whichever is more."""
        return max(row.flops / self.flops, row.bytes / self.bytes_per_second)


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@dataclass
class Results:
    environment: dict[str, Any]
    tables: list[Table] = field(default_factory=list)
    created: str = field(default_factory=_now)

    @property
    def failed_rows(self) -> list[Row]:
        return [row for table in self.tables for row in table.rows if row.failures]

    def limits(self, device: str) -> Limits | None:
        tables = [t for t in self.tables if (t.suite, t.device) == ("limits", device)]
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
        try:
            document = json.loads(path.read_bytes())
            if document["format"] == FORMAT:
                tables = [_table(**table) for table in document["tables"]]
                return cls(dict(document["environment"]), tables, document["created"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a file from nbops bench --json ({error!r})") from error
        raise ValueError(f"{path} has format {document['format']!r}; this nbops reads {FORMAT}")


def _table(rows: list[dict[str, Any]], **heading: str) -> Table:
    return Table(**heading, rows=[_row(**row) for row in rows])


def _row(timings: dict[str, dict[str, Any]], **rest: Any) -> Row:
    parsed = {name: Timing(**timing) for name, timing in timings.items()}
    if not all(0 < timing.seconds < math.inf and timing.spread >= 0 for timing in parsed.values()):
        raise ValueError(f"a time must be positive and finite, got {timings}")
    return Row(timings=parsed, **rest)
