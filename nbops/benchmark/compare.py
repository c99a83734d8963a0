"""Find performance regressions: cases that are slower than in saved results, beyond the noise."""

import math
from typing import Any, NamedTuple

from tabulate import tabulate

from nbops.benchmark.environment import hardware
from nbops.benchmark.report import significant
from nbops.benchmark.results import OURS, Results, Row

_LEAST_NOISE = 0.05  # what two runs differ by, however steady each was
_SPREADS = 2  # interquartile ranges
_CONTROLS = ("NumPy", "PyTorch", "cuBLAS")  # no change to nbops can slow these


class Change(NamedTuple):
    case: str
    old_seconds: float
    new_seconds: float
    drift: float  # how much slower the outside peers got, if at all
    noise: float

    @property
    def is_slowdown(self) -> bool:
        return self.new_seconds / self.old_seconds / self.drift > 1 + self.noise


def require_same_hardware(old: Results, environment: dict[str, Any]) -> None:
    before, now = hardware(old.environment), hardware(environment)
    if before != now:
        raise ValueError(f"the old results are from {before}, which cannot be compared with {now}")


def changes(old: Results, new: Results) -> list[Change]:
    require_same_hardware(old, new.environment)
    before = _timed_rows(old)
    found = [
        _change(key, before[key], row) for key, row in _timed_rows(new).items() if key in before
    ]
    if not found:
        raise ValueError("the two runs timed no case in common: give both the same options")
    return found


def render(found: list[Change]) -> str:
    rows = [
        (
            change.case,
            significant(change.old_seconds * 1e3),
            significant(change.new_seconds * 1e3),
            f"{change.new_seconds / change.old_seconds - 1:+.0%}",
            f"{change.drift * (1 + change.noise) - 1:+.0%}",
            "SLOWER" if change.is_slowdown else "ok",
        )
        for change in found
    ]
    headers = ("case", "old ms", "new ms", "change", "allowed", "")
    table = tabulate(rows, headers, disable_numparse=True, colalign=["left", *["right"] * 5])
    slower = sum(change.is_slowdown for change in found)
    return f"{table}\n{slower} of {len(found)} cases are slower beyond the noise."


def _timed_rows(results: Results) -> dict[str, Row]:
    """The limits describe the machine, not nbops."""
    return {
        f"{table.suite} {row.case} {table.dtype}": row
        for table in results.tables
        if table.suite != "limits"
        for row in table.timed_rows
    }


def _change(case: str, old: Row, new: Row) -> Change:
    controls = [name for name in _CONTROLS if name in old.timings and name in new.timings]
    drifts = [new.timings[name].seconds / old.timings[name].seconds for name in controls]
    before, after = old.timings[OURS], new.timings[OURS]
    noise = _LEAST_NOISE + _SPREADS * math.hypot(before.spread, after.spread)
    return Change(case, before.seconds, after.seconds, max(min(drifts, default=1), 1), noise)
