"""All that needs a GPU, in one bounded run: the kernel tests, then every benchmark suite.

Run it from a checkout. It installs nothing and needs no network. The exit status is 1 if anything
failed or ran out of time.
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from nbops.benchmark import environment, isolation, kernel_tests, report, runner
from nbops.benchmark.contest import Settings, describe_failure
from nbops.benchmark.results import Results, Row, Table
from nbops.benchmark.suites import SUITES, Suite
from nbops.errors import NbopsError
from nbops.runtime import threads

_SECONDS = 450
_LEAST_SECONDS_PER_CASE = 30  # for a start-up, a compile and cuDNN's search
_TESTS_WEIGHT = 12
_COMPILE_SHARE = 0.15  # of the whole time, at most
_REHEARSAL = Settings("emulator:sm_90", quick=True)
_REHEARSED_TESTS = "tests/kernels/test_gemm.py::test_relu_keeps_nan"
_MOST_FAILURES_SHOWN = 20


class Section(NamedTuple):
    table: Table
    weight: int
    rows: Callable[[float], Iterable[Row]]  # given its time limit in seconds


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    deadline = time.monotonic() + args.seconds
    settings = _REHEARSAL if args.rehearse else Settings(args.device, args.quick, batch=args.batch)
    path = args.out or _default_path(args.rehearse)
    names = args.sections or ["tests", *SUITES]
    try:
        if not (settings.on_gpu or args.rehearse):
            raise ValueError(f"--device must be cuda or cuda:N, got {args.device!r}")
        sections = [_section(name, settings) for name in names]
        results = Results(environment.describe(settings.device))
        results.save(path)
    except (NbopsError, ValueError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    print(report.heading(results), end="\n\n", flush=True)
    suites = [SUITES[name] for name in names if name in SUITES]
    if suites and threads.count() > 1:
        _compile_ahead(suites, settings, _COMPILE_SHARE * args.seconds)
    run_sections(sections, results, path, deadline)
    print(_summary(results, path))
    return int(bool(results.failed_rows))


def run_sections(sections: list[Section], results: Results, path: Path, deadline: float) -> None:
    """Each gets its share of the time that is left, and the file is saved after every row."""
    for position, (table, weight, rows) in enumerate(sections):
        start = time.monotonic()
        share = weight / sum(section.weight for section in sections[position:])
        results.tables.append(table)
        try:
            for row in rows(max(deadline - start, 0) * share):
                table.rows.append(row)
                results.save(path)
        except Exception as error:
            table.rows.append(Row(table.suite, failures=[describe_failure("the section", error)]))
            results.save(path)
        text = report.render(results, table) if table.rows else f"{table.title}: no cases here"
        print(f"{text}\n({time.monotonic() - start:.0f} s)\n", flush=True)


def suite_section(name: str, suite: Suite, settings: Settings) -> Section:
    def rows(seconds: float) -> Iterable[Row]:
        # A hung case must leave time for the others.
        per_case = max(_LEAST_SECONDS_PER_CASE, seconds / 2)
        return isolation.isolated_rows(suite, settings, seconds=seconds, seconds_per_case=per_case)

    return Section(runner.empty_table(name, suite, settings), suite.weight, rows)


def _section(name: str, settings: Settings) -> Section:
    if name in SUITES:
        return suite_section(name, SUITES[name], settings)
    if name != "tests":
        raise ValueError(f"a section must be one of tests, {', '.join(SUITES)}, got {name!r}")
    if not (kernel_tests.ROOT / "tests" / "kernels").is_dir():
        raise ValueError("the tests section needs a checkout of nbops: run it from one")
    selection = _REHEARSED_TESTS if settings.on_emulator else "tests/kernels"
    table = Table(name, "Kernel tests", settings.device_name, "all types")
    rows = functools.partial(kernel_tests.run, settings.device_name, selection)
    return Section(table, _TESTS_WEIGHT, rows)


def _compile_ahead(suites: list[Suite], settings: Settings, seconds: float) -> None:
    start = time.monotonic()
    try:
        isolation.compile_ahead(suites, settings, seconds)
    except Exception as error:  # the sections will compile for themselves, or report the cause
        print(f"Compiling ahead stopped: {error!r}")
    print(f"Compiled ahead for {time.monotonic() - start:.0f} s.\n", flush=True)


def _summary(results: Results, path: Path) -> str:
    rows = sum(len(table.rows) for table in results.tables)
    failures = report.failures(results.failed_rows)[:_MOST_FAILURES_SHOWN]
    return "\n".join([*failures, f"{len(results.failed_rows)} of {rows} rows failed. Saved {path}"])


def _default_path(is_rehearsal: bool) -> Path:
    """A rehearsal never replaces results from a GPU."""
    folder = Path(os.environ.get("OUT") or kernel_tests.ROOT / "bench" / "results")
    return folder / ("gpu-check-rehearsal.json" if is_rehearsal else "gpu-check.json")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m nbops.benchmark.gpu_check", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"any of tests, {', '.join(SUITES)} (default: all)")
    add("--device", default="cuda", help="cuda or cuda:N")
    add("--quick", action="store_true", help="a few cases of each suite")
    add("--batch", type=int, help="images per batch")
    add("--seconds", type=float, default=_SECONDS, help="for the whole run (default: %(default)s)")
    add("--out", type=Path, help="default: gpu-check.json, in $OUT or else in bench/results")
    add("--rehearse", action="store_true", help="the same steps on the emulator, at tiny sizes")
    return parser


if __name__ == "__main__":
    sys.exit(main())
