"""Check and time the kernels beside their peers.

With no GPU it times cpu, then checks the GPU kernels on the emulator. The exit status is 1 if a
result is wrong or, with --compare, slower.
"""

import argparse
import os
from pathlib import Path

from nbops.benchmark import compare, environment, pages, plot, report, runner
from nbops.benchmark.cases import Cases, Settings
from nbops.benchmark.results import Results, Table
from nbops.benchmark.suites import SUITES
from nbops.dtypes import FLOATS
from nbops.errors import MissingExtra
from nbops.runtime import devices
from nbops.runtime.cache.files import require_room

_DEFAULT_SUITES = [name for name, suite in SUITES.items() if suite.is_default]
_LARGEST_BATCH = 2**31 // (112 * 112 * 64)  # at which ResNet-50's first result fills a 32-bit index


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)} (default: {' '.join(_DEFAULT_SUITES)})",
    )
    add("--page", choices=pages.NAMES, help="in a clone: measure and rewrite bench/results/PAGE.md")
    add("--quick", action="store_true", help="a few small cases")
    add("--device", help="cpu, cuda, cuda:N, emulator or emulator:sm_90 (default: the best)")
    add("--dtype", choices=FLOATS, help="default: float32 on cpu, else float16")
    add("--batch", type=int, help="images per batch (default: 16 on cpu, 128 on a GPU)")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add(
        "--plot",
        type=Path,
        nargs="?",
        const=Path("nbops-bench.png"),
        metavar="FILE",
        help="draw the peer comparison and a roofline (default: %(const)s)",
    )
    add("--compare", type=Path, metavar="OLD", help="fail on a slowdown since these saved results")
    add(
        "--load", type=Path, metavar="FILE", help="run nothing; show, plot or compare saved results"
    )


def run(args: argparse.Namespace) -> int:
    _check_arguments(args)
    if args.plot:
        plot.require_drawable(args.plot)
    old = Results.load(args.compare) if args.compare else None
    measure = _measure_page if args.page else _measure
    results = _show(Results.load(args.load)) if args.load else measure(args, old)
    if args.json:
        results.save(args.json)
        print(f"Saved {args.json}")
    if args.plot:
        plot.draw(results, args.plot)
        print(f"Drew {args.plot}")
    changes = compare.changes(old, results) if old else []
    if changes:
        print(compare.render(changes))
    return int(bool(results.failed_rows) or any(change.is_slowdown for change in changes))


def _check_arguments(args: argparse.Namespace) -> None:
    """Before the run, so that a slip does not cost minutes."""
    for name in args.suites:
        if name not in SUITES:
            raise ValueError(f"a suite must be one of {', '.join(SUITES)}, got {name!r}")
    if args.batch is not None and not 1 <= args.batch <= _LARGEST_BATCH:
        raise ValueError(
            f"--batch must be at least 1 and at most {_LARGEST_BATCH}, got {args.batch}"
        )
    if args.page and (args.suites or args.dtype):
        raise ValueError("a page has its own suites and dtype, so --page takes neither")
    to_run = args.suites, args.page, args.quick, args.device, args.dtype, args.batch
    if args.load and any(to_run):
        raise ValueError("--load runs nothing, so it takes only --json, --plot and --compare")
    for path in filter(None, (args.json, args.plot)):
        folder = Path(os.path.realpath(path)).parent
        if path.is_dir() or not (path.exists() or folder.is_dir()):
            raise ValueError(f"{path} must name a file in a folder that exists")
        if path.is_file() or not path.exists():  # a pipe takes no room
            require_room(folder)


def _show(results: Results) -> Results:
    tables = [report.render(results, table) for table in results.tables if table.rows]
    print(report.heading(results), *tables, sep="\n\n", end="\n\n")
    return results


def _measure(args: argparse.Namespace, old: Results | None) -> Results:
    """Run the suites on the chosen device. With no GPU and no choice, on cpu and the emulator."""
    device = devices.get_device(args.device or ("cuda" if devices.has_gpu() else "cpu"))
    results = _start(device, old)
    _run_suites(args, results, device)
    if args.device is None and device.name == "cpu":
        try:
            _run_suites(args, results, devices.get_device("emulator"))
        except MissingExtra as missing:
            print(f"No emulator table. {missing}.")
    return results


def _measure_page(args: argparse.Namespace, old: Results | None) -> Results:
    """Run a page's suites. Only a full, sound run with no other option rewrites the page."""
    page = pages.load(args.page)
    settings = page.settings_with(args.quick, args.device, args.batch)
    results = _start(settings.device, old)
    for name, suite in page.suites.items():
        _run_suite(results, page.empty_table(name, settings), suite, settings)
    if results.failed_rows:
        return results
    results.tables.append(page.goals_table(results))
    print(report.render(results, results.tables[-1]), end="\n\n")
    if settings.timed and (results.was_busy or environment.peer_handicaps()):
        print("The page is left as it is: it needs an idle machine, and the peers at their best.")
    elif settings == page.settings:
        print(f"Saved {pages.save(args.page, results)}")
    return results


def _start(device: devices.Device, old: Results | None) -> Results:
    results = Results(environment.describe(device))
    if old:
        compare.require_same_hardware(old, results.environment)
    print(report.heading(results), end="\n\n", flush=True)
    return results


def _run_suites(args: argparse.Namespace, results: Results, device: devices.Device) -> None:
    has_peers = not device.name.startswith("emulator")
    settings = Settings(device.name, args.quick, args.dtype, args.batch, peers=has_peers)
    wanted = {*(args.suites or _DEFAULT_SUITES), *(["limits"] if args.plot else [])}
    for name, suite in SUITES.items():
        if name not in wanted:
            continue
        table = runner.empty_table(name, suite.cases, settings)
        _run_suite(results, table, suite.cases, settings)
        if not table.rows and name in args.suites:
            print(f"The {name} suite has no cases for {table.device} in {table.dtype}.\n")


def _run_suite(results: Results, table: Table, suite: Cases, settings: Settings) -> None:
    try:
        runner.fill(table, suite, settings)
    finally:  # after Ctrl-C too, show what there is
        if table.rows:
            results.tables.append(table)
            print(report.render(results, table), end="\n\n", flush=True)
