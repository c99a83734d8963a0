"""The recorded results of a checkout: ``nbops bench --page cpu`` rewrites bench/results/cpu.md.

``bench/cpu.py`` defines that page as ``PAGE``, and its docstring is the page's introduction. These
modules are not in the package, as they need the tests' Triton kernels and PyTorch models.
"""

import importlib
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nbops.benchmark import report, runner
from nbops.benchmark.cases import Cases, Settings
from nbops.benchmark.environment import CHECKOUT
from nbops.benchmark.results import Results, Row, Table
from nbops.runtime.cache.files import write_atomically

NAMES = (
    *("machine_code", "training_step", "footprint", "groups", "fold_accuracy", "launch_cost"),
    *("cpu", "resnet50", "pytorch", "compile", "autodiff", "tuning", "emulator", "numba_suite"),
)
RESULTS = CHECKOUT / "bench" / "results"

Goal = tuple[str, bool]  # a target with this run's figure, and whether the run met it


class Page(NamedTuple):
    """Suites that are recorded together, and the goals that their rows are held to."""

    suites: Mapping[str, Cases]
    goals: Callable[..., Iterable[Goal]]  # takes the rows of each suite, in order
    settings: Settings = Settings("cpu")
    runs_on_gpu: bool = False

    def settings_with(self, quick: bool, device: str | None, batch: int | None) -> Settings:
        settings = replace(self.settings, device_name=device or "cpu", quick=quick, batch=batch)
        if settings.device_name != "cpu" and not (self.runs_on_gpu and settings.on_gpu):
            raise ValueError(f"this page cannot be measured on {device}: omit --device")
        return replace(settings, repeats=1) if quick else settings

    def empty_table(self, name: str, settings: Settings) -> Table:
        """Make a suite's table. A table of counts names no device: they hold on any machine."""
        table = runner.empty_table(name, self.suites[name], settings)
        return table if settings.timed else replace(table, device="", dtype="")

    def goals_table(self, results: Results) -> Table:
        """List the goals. A missed one is no failure, as times depend on the machine."""
        goals = self.goals(*(table.rows for table in results.tables))
        rows = [Row(text, facts={"goal": "met" if met else "MISSED"}) for text, met in goals]
        return Table("goals", "Goals", "", "", rows)


def load(name: str) -> Page:
    """Import a page from the checkout's ``bench`` folder."""
    if not (CHECKOUT / "bench" / f"{name}.py").is_file():
        raise ValueError("--page needs a checkout of nbops: run it from one")
    sys.path[:0] = map(str, (CHECKOUT / "bench", CHECKOUT))
    try:
        return importlib.import_module(name).PAGE
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}: run pip install '.[test]' in the checkout") from error


def save(name: str, results: Results) -> Path:
    """Write a page as Markdown, with its command, hardware and versions."""
    title, _, introduction = (sys.modules[name].__doc__ or name).partition("\n")
    command = f'`make bench ARGS="--page {name}"` on {report.heading(results)}'
    tables = [report.render(results, table, markdown=True) for table in results.tables]
    parts = [f"# {title.rstrip('.')}", command.replace("\n", "; "), introduction.strip(), *tables]
    path = RESULTS / f"{name}.md"
    write_atomically(path, ("\n\n".join(parts) + "\n").encode())
    return path
