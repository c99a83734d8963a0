"""Format benchmark results as plain text or Markdown tables."""

import statistics
from typing import Any

from tabulate import tabulate

from nbops.benchmark.environment import hardware
from nbops.benchmark.results import OURS, Limits, Results, Row, Table
from nbops.benchmark.steadiness import WIDEST_SPREAD, is_doubtful, was_busy
from nbops.runtime.devices.gpu_specs import is_emulated

_WITHHELD = "withheld"


def heading(results: Results) -> str:
    versions = results.environment.get("versions", {})
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    lines = hardware(results.environment), listed, results.environment.get("peers")
    return "\n".join(str(line) for line in lines if line is not None)


def render(results: Results, table: Table, markdown: bool = False) -> str:
    limits = None if table.suite == "limits" else results.limits(table.device)
    cells = [_cells(table, row, limits) for row in table.rows]
    columns = list(dict.fromkeys(column for row in cells for column in row))
    columns = [name for name in columns if any(row.get(name) is not None for row in cells)]
    columns.sort(key=lambda column: column == "check")
    body = tabulate(
        [[row.get(column) for column in columns] for row in cells],
        columns if markdown else [column.replace(" ", "\n", 1) for column in columns],
        "github" if markdown else "simple",
        disable_numparse=True,
        colalign=["left", *["right"] * (len(columns) - 1)],
    )
    title = f"{table.title} ({table.device}, {table.dtype})" if table.device else table.title
    parts = [title, body, *_footnotes(results, table), *_cautions(cells), *failures(table.rows)]
    return "## " + "\n\n".join(parts) if markdown else "\n".join(parts)


def failures(rows: list[Row]) -> list[str]:
    """List the rows' failures, one line each. The JSON file has the detail."""
    return [f"FAILED {row.case}: {text.splitlines()[0]}" for row in rows for text in row.failures]


def significant(number: float) -> str:
    """Format a number to three digits, with no exponent if it is large."""
    return f"{number:.0f}" if number >= 100 else f"{number:#.3g}"


def _cells(table: Table, row: Row, limits: Limits | None) -> dict[str, Any]:
    cells: dict[str, Any] = {"case": row.case}
    if ours := row.timings.get(OURS):
        unit, scale = ("TFLOP/s", 1e12) if table.device.startswith("cuda") else ("GFLOP/s", 1e9)
        cells["time ms"] = significant(ours.seconds * 1e3)
        cells["spread"] = f"{ours.spread:.0%}"
        for name, work in ((unit, row.flops / scale), ("GB/s", row.bytes / 1e9)):
            cells[name] = significant(work / ours.seconds) if work else None
        if limits and (row.flops or row.bytes):
            cells["of limit"] = _share_of_limit(row, limits)
        for peer in table.peers:
            cells[f"vs {peer}"] = _ratio(row, peer) if peer in row.timings else None
    if OURS in row.errors:
        cells["error"] = f"{row.errors[OURS]:.1e}"
    for name, fact in row.facts.items():
        cells[name] = significant(fact) if isinstance(fact, float) else fact
    if table.device or row.failures:
        cells["check"] = "FAILED" if row.failures else "ok"
    return cells


def _ratio(row: Row, peer: str) -> str:
    return f"{row.speedup(peer):.2f}x" + "?" * is_doubtful(row.timings[OURS], row.timings[peer])


def _share_of_limit(row: Row, limits: Limits) -> str:
    """One over 100% has its reason, or is withheld: the limit or the row was then mistimed."""
    ours = row.timings[OURS]
    share = round(limits.floor(row) / ours.seconds, 2)
    if share <= 1:
        return f"{share:.0%}" + "?" * is_doubtful(ours)
    if row.flops / ours.seconds > limits.flops:
        return f"{share:.0%} by Winograd" if row.facts.get("algorithm") == "winograd" else _WITHHELD
    return f"{share:.0%} by reading" if share < 2 else _WITHHELD


def _cautions(cells: list[dict[str, Any]]) -> list[str]:
    texts = [cell for row in cells for cell in row.values() if isinstance(cell, str)]
    cautions = {
        "?": f"A ? marks a figure from a busy machine, or with a spread over {WIDEST_SPREAD:.0%}.",
        "by Winograd": "Winograd does fewer multiplications than are counted.",
        "by reading": "Reading can be up to twice as quick as the copy that sets the limit.",
        _WITHHELD: "A share that passed the limit for no known reason is withheld.",
    }
    return [said for mark, said in cautions.items() if any(x.endswith(mark) for x in texts)]


def _footnotes(results: Results, table: Table) -> list[str]:
    if table.device.startswith("emulator") or is_emulated(hardware(results.environment)):
        return ["The GPU kernels ran on the emulator, at reduced size. Nothing was timed."]
    means = []
    for peer in table.peers:
        ratios = [row.speedup(peer) for row in table.timed_rows if peer in row.timings]
        means.append(f"{statistics.geometric_mean(ratios):.2f}x {peer}")
    methods = sorted({row.timings[OURS].method for row in table.timed_rows})
    notes = [f"Timed by {' and '.join(methods)}."] if methods else []
    if was_busy(timing for row in table.rows for timing in row.timings.values()):
        notes.append("No mean is given: run it again when the machine is idle.")
    elif means:
        notes.append(f"In geometric mean, nbops has the speed of {', '.join(means)}.")
    return [" ".join(notes)] if notes else []
