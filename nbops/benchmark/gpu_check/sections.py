"""The sections of gpu-check. Each fills one table, and can resume it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, cast

from nbops.benchmark import runner
from nbops.benchmark.cases import Settings
from nbops.benchmark.environment import CHECKOUT
from nbops.benchmark.gpu_check import gpu_tests, isolation
from nbops.benchmark.gpu_check.gpu_tests import WHOLE, Selection
from nbops.benchmark.gpu_check.isolation import NOT_RUN
from nbops.benchmark.gpu_check.precompile import compile_ahead
from nbops.benchmark.results import Row, Table
from nbops.benchmark.suites import SUITES, Suite
from nbops.tuning import workers

# The most telling first: whether the kernels are right, and then how fast.
NAMES = ("selftest", "tests", *(name for name in SUITES if name != "selftest"), "more-tests")
_SAMPLED_WHEN_QUICK = 25  # one in so many of the further tests


class Section(Protocol):
    @property
    def name(self) -> str: ...

    def blank_table(self) -> Table:
        """Make its table, with a row that says "not run" for each thing to do."""

    def fill(self, table: Table, deadline: float) -> Iterator[None]:
        """Replace such rows, yielding whenever there is something to save."""


def is_unfinished(table: Table) -> bool:
    return any(NOT_RUN in row.failures for row in table.rows)


def section_named(name: str, settings: Settings) -> Section:
    if name not in NAMES:
        raise ValueError(f"a section must be one of {', '.join(NAMES)}, got {name!r}")
    if name in SUITES:
        return SuiteSection(name, SUITES[name], settings)
    if not (CHECKOUT / "tests" / "kernels").is_dir():
        raise ValueError(f"the {name} section needs a checkout of nbops: run it from one")
    if name == "tests":
        return TestSection(name, "The quick tests", Selection("not sweep"), settings)
    every = _SAMPLED_WHEN_QUICK if settings.quick else 1
    return TestSection(name, "The other tests", Selection("sweep", every), settings)


@dataclass(frozen=True)
class SuiteSection:
    name: str
    suite: Suite
    settings: Settings

    def blank_table(self) -> Table:
        table = runner.empty_table(self.name, self.suite.cases, self.settings)
        cases = self.suite.cases(self.settings)
        table.rows = [Row(case.name, failures=[NOT_RUN]) for case in cases]
        return table

    def fill(self, table: Table, deadline: float) -> Iterator[None]:
        indices = [index for index, row in enumerate(table.rows) if NOT_RUN in row.failures]
        if self.settings.on_gpu and workers.spare_cores():
            with workers.pool() as pool:
                kernels = compile_ahead(self.suite, self.settings, indices, pool, deadline)
            print(f"{self.name}: {kernels} kernels were compiled ahead, or cached.", flush=True)
        for index, row in isolation.isolated_rows(self.suite, self.settings, indices, deadline):
            table.rows[index] = row
            yield


@dataclass(frozen=True)
class TestSection:
    name: str
    title: str
    selection: Selection
    settings: Settings

    def blank_table(self) -> Table:
        rows = [Row(WHOLE, failures=[NOT_RUN])]
        return Table(self.name, self.title, self.settings.device_name, "all types", rows)

    def fill(self, table: Table, deadline: float) -> Iterator[None]:
        gpu = cast(Any, self.settings.device)
        done = [row for row in table.rows if NOT_RUN not in row.failures]
        *files, whole = gpu_tests.run(self.selection, gpu.index, [r.case for r in done], deadline)
        table.rows = [*done, *files, whole]
        for fact in table.rows[0].facts:
            whole.facts[fact] = sum(row.facts.get(fact, 0) for row in table.rows[:-1])
        if failed := whole.facts.get("failed"):
            whole.failures.append(f"{failed} of the tests failed")
        if self.name == "tests" and not whole.failures:
            unused = [kind for kind in _loops_of(gpu.spec.capability) if not whole.facts.get(kind)]
            whole.failures += [f"no test launched {kind}" for kind in unused]
        yield


def _loops_of(capability: int) -> tuple[str, ...]:
    """Those that a GPU's defaults use for float16. Without them, the tests prove little."""
    return ("wgmma", "TMA") if capability == 90 else ("mma",) if capability >= 80 else ("fma",)
