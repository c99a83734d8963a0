"""nbops.compile on the cpu, beside eager nbops, eager PyTorch and torch.compile."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _report import Report, parser

from nbops.benchmark.contest import Settings
from nbops.benchmark.results import OURS
from nbops.benchmark.suites import compiled
from nbops.benchmark.suites.compiled import EAGER, TORCH, TORCH_COMPILE

PEERS = (EAGER, TORCH, TORCH_COMPILE)
HEADERS = ["case", "nbops ms", *(f"{peer} / nbops" for peer in PEERS), "nbops error"]
EXAMPLES = Path(__file__).parent.parent / "examples"
FIRST_STEP = "from force_field import *; train(Model(*{}), 1, report=len)"


def speedup(row, peer):
    timed = OURS in row.timings and peer in row.timings
    return row.timings[peer].seconds / row.timings[OURS].seconds if timed else float("nan")


def tabulate(report, heading, rows):
    lines = [
        [name, 1e3 * row.timings[OURS].seconds, *(speedup(row, x) for x in PEERS), row.errors[OURS]]
        for name, row in rows.items()
        if OURS in row.timings
    ]
    report.table(heading, lines, HEADERS)
    for name, row in rows.items():
        for failure in row.failures:
            report.text(f"- {name}: {failure.splitlines()[0]}")


def force_field(report, settings, model, torch_compile):
    rows = {
        f"{atoms} atoms": compiled.force_field(
            settings, atoms, model, torch_compile and atoms == 192
        )
        for atoms in ((20,) if settings.quick else (192, 64, 512))
    }
    tabulate(report, "The force field's loss and gradients", rows)
    name, row = next(iter(rows.items()))
    for peer, goal in ((EAGER, 1.8), (TORCH, 1.4)):
        ratio = speedup(row, peer)
        report.target(f"{goal}x {peer} at {name}: {ratio:.2f}x", ratio >= goal)


def chains(report, settings):
    cases = [case for case in compiled.cases(settings) if case.name.split()[0] in compiled.CHAINS]
    rows = {case.name: case.run() for case in cases}
    tabulate(report, "Chains, forward plus backward", rows)
    mean = statistics.geometric_mean([speedup(row, TORCH_COMPILE) for row in rows.values()])
    report.target(f"level with torch.compile in geometric mean: {mean:.2f}x", mean >= 1)


def start_up(report, model):
    """A new process, from its start to the end of the example's first training step."""
    command = [sys.executable, "-c", FIRST_STEP.format(tuple(model))]
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(4):
            start = time.perf_counter()
            environment = {**os.environ, "FLAGS_cache_dir": cache}
            subprocess.run(command, check=True, cwd=EXAMPLES, env=environment)
            seconds.append(time.perf_counter() - start)
    warm = statistics.median(seconds[1:])
    rows = [["cold", seconds[0]], ["warm", warm]]
    report.table("Start-up to the end of the first training step", rows, ["cache", "seconds"])
    report.target(f"a warm start under 3 s: {warm:.2f} s", warm < 3)


def main():
    arguments = parser(__doc__)
    sections = ("force-field", "chains", "start-up")
    arguments.add_argument("--only", choices=sections, help="one section; saves nothing")
    arguments.add_argument(
        "--no-torch-compile", action="store_true", help="for the force field, where it is slow"
    )
    options = arguments.parse_args()
    report = Report("nbops.compile", packages=["numba", "numpy", "torch"], quick=options.quick)
    settings, model = Settings("cpu", quick=options.quick), compiled.example().Model()
    if options.only in (None, "force-field"):
        force_field(report, settings, model, not options.no_torch_compile)
    if options.only in (None, "chains"):
        chains(report, settings)
    if options.only in (None, "start-up"):
        start_up(report, model)
    if options.only is None:
        report.save()


if __name__ == "__main__":
    main()
