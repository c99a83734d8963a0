"""Run the self-tests, the tests and every benchmark suite on a GPU, in a bounded time.

Run it from a checkout. It installs nothing and needs no network. If time runs out, run it again
and it goes on from there. The exit status is 1 if anything failed or has not run.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from nbops.benchmark import environment, main_loops, report
from nbops.benchmark.cases import Settings, describe_failure
from nbops.benchmark.environment import CHECKOUT
from nbops.benchmark.gpu_check import gpu_tests
from nbops.benchmark.gpu_check.isolation import NOT_RUN
from nbops.benchmark.gpu_check.sections import NAMES, Section, is_unfinished, section_named
from nbops.benchmark.results import Results, Row, Table
from nbops.errors import NbopsError
from nbops.tuning import workers
from nbops.version import hash_of_files, source_version

_SECONDS = 450
_REHEARSAL_SECONDS = 7200
_MOST_FAILURES_SHOWN = 20


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    deadline = time.monotonic() + (_SECONDS if args.seconds is None else args.seconds)
    settings = Settings(args.device, args.quick, batch=args.batch)
    path = args.out or _default_path(args.rehearse)
    try:
        if args.rehearse:
            return _rehearse(args, path)
        if not settings.on_gpu:
            raise ValueError(f"--device must be cuda or cuda:N, got {args.device!r}")
        sections = [section_named(name, settings) for name in dict.fromkeys(args.sections or NAMES)]
        results = resumed(args.resume or path, _environment(settings), sections)
        results.save(path)
    except (NbopsError, ValueError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    print(report.heading(results), end="\n\n", flush=True)
    with workers.pool():
        run_sections(sections, results, path, deadline)
    print(summary(results, path))
    asked = {section.name for section in sections}
    return int(any(row.failures for t in results.tables if t.suite in asked for row in t.rows))


def resumed(earlier: Path, described: dict[str, Any], sections: list[Section]) -> Results:
    """Load or start the results: a table for each section, with rows marked as not run.

    An earlier run of the same code on the same GPU is kept. If it finished all these sections,
    they are run again.
    """
    results = Results(described)
    if earlier.is_file() and (loaded := _loaded(earlier)) and loaded.environment == described:
        results = loaded
    tables = {table.suite: table for table in results.tables}
    goes_on = any(s.name not in tables or is_unfinished(tables[s.name]) for s in sections)
    for section in sections:
        if not (goes_on and section.name in tables):
            tables[section.name] = section.blank_table()
    results.tables = list(tables.values())
    return results


def run_sections(sections: list[Section], results: Results, path: Path, deadline: float) -> None:
    """Run the sections in order, until the deadline. The file is saved after every row."""
    tables = {table.suite: table for table in results.tables}
    for section in sections:
        table, start = tables[section.name], time.monotonic()
        if start >= deadline or not is_unfinished(table):
            continue
        try:
            for _ in section.fill(table, deadline):
                results.save(path)
        except Exception as error:
            table.rows.append(Row(section.name, failures=[describe_failure("the section", error)]))
            results.save(path)
        print(f"{_rendered(results, table)}\n({time.monotonic() - start:.0f} s)\n", flush=True)


def summary(results: Results, path: Path) -> str:
    rows = [row for table in results.tables for row in table.rows]
    failed = [row for row in rows if set(row.failures) - {NOT_RUN}]
    lines = report.failures(failed)[:_MOST_FAILURES_SHOWN]
    for table in results.tables:
        if loops := _loops_of(table):
            lines.append(f"Main loops in {table.suite}: {loops}")
    if unfinished := [table.suite for table in results.tables if is_unfinished(table)]:
        lines.append(f"Not finished: {', '.join(unfinished)}. Run this again to go on.")
    return "\n".join([*lines, f"{len(failed)} of {len(rows)} rows failed. Saved {path}"])


def _loops_of(table: Table) -> str:
    """How many launches of the tests, or how many cases of a suite, ran each."""
    counts: Counter[str] = Counter()
    for row in (row for row in table.rows if row.case != gpu_tests.WHOLE):
        counts.update(row.facts.get("loop", "").split())
        counts.update({kind: row.facts.get(kind, 0) for kind in main_loops.KINDS})
    return ", ".join(f"{kind} {counts[kind]}" for kind in main_loops.KINDS if counts[kind])


def _rendered(results: Results, table: Table) -> str:
    rows = [row for row in table.rows if row.failures != [NOT_RUN]]
    ran = Table(table.suite, table.title, table.device, table.dtype, rows)
    return report.render(results, ran) if rows else f"{table.title}: nothing ran"


def _environment(settings: Settings) -> dict[str, Any]:
    source = source_version() + hash_of_files(CHECKOUT / "tests")
    run = {"source": source, "quick": settings.quick, "batch": settings.batch}
    return environment.describe(settings.device) | {"gpu-check": run}


def _loaded(path: Path) -> Results | None:
    try:
        return Results.load(path)
    except ValueError:
        return None


def _rehearse(args: argparse.Namespace, path: Path) -> int:
    """This same program, at small sizes, on the emulated GPU of the tests."""
    if not (CHECKOUT / "tests" / "emulated_gpu").is_dir():
        raise ValueError("a rehearsal needs a checkout of nbops: run it from one")
    seconds = _REHEARSAL_SECONDS if args.seconds is None else args.seconds
    command = [sys.executable, "-m", "tests.emulated_gpu", args.arch]
    command += ["-m", "nbops.benchmark.gpu_check", *args.sections, "--quick"]
    command += [f"--seconds={seconds}", f"--out={path.absolute()}"]
    command += [f"--resume={args.resume.absolute()}"] if args.resume else []
    return subprocess.run(command, cwd=CHECKOUT).returncode


def _default_path(is_rehearsal: bool) -> Path:
    """A rehearsal never replaces results from a GPU."""
    folder = Path(os.environ.get("OUT") or CHECKOUT / "bench" / "results")
    return folder / ("gpu-check-rehearsal.json" if is_rehearsal else "gpu-check.json")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m nbops.benchmark.gpu_check", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"any of {', '.join(NAMES)} (default: all, in that order)")
    add("--device", default="cuda", help="cuda or cuda:N")
    add("--quick", action="store_true", help="a few cases of each suite")
    add("--batch", type=int, help="images per batch")
    add("--seconds", type=float, help=f"for the whole run (default: {_SECONDS})")
    add("--out", type=Path, help="default: gpu-check.json, in $OUT or else in bench/results")
    add("--resume", type=Path, metavar="FILE", help="the run to go on from (default: --out)")
    add("--rehearse", action="store_true", help="with no GPU: CuPy on the emulator, at small sizes")
    add("--arch", default="sm_90", choices=("sm_80", "sm_90"), help="of the rehearsal's GPU")
    return parser
