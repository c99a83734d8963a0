"""numba-cuda's own tests, with no GPU

The tests are read from the installed package: its `cudapy` folder, less the modules that launch
nothing or need several processes or GPUs. They run unchanged in one process, under
`nbops emulate --keep-going` and on Numba's simulator. Skipped tests include the failures that Numba
expects. No time here says anything about a GPU.

Two tests take far larger problems off the simulator: a matmul of 1,600 in place of 16, and 1,000
sweeps of 256 x 256 in place of 20 of 4 x 4. The second row of times leaves them out.
"""

import functools
import tempfile
from collections import Counter

from _common import run_page

from nbops.benchmark.cases import Case
from nbops.benchmark.pages import Page
from nbops.benchmark.results import Row
from nbops.emulation.suppressions import read_suppressions
from tests.emulation import numba_suite

WANTED_PASSES, WANTED_RATIO = 1285, 1.5
QUICK_MODULES = ["freevar", "datetime"]
RESIZED = ("test_matmul.py", "test_laplace.py")


@functools.cache
def runs(quick):
    """On the simulator, compiling, and from the cache."""
    modules = QUICK_MODULES if quick else numba_suite.modules()
    simulated = numba_suite.run(modules, simulate=True)
    with tempfile.TemporaryDirectory() as cache:
        return simulated, *(numba_suite.run(modules, FLAGS_cache_dir=cache) for _ in range(2))


def outcomes(settings):
    """Outcomes"""

    def count(which):
        finished = runs(settings.quick)[which]
        return Row(facts={v: len(finished.having(v)) for v in ("passed", "failed", "skipped")})

    yield Case("nbops emulate", lambda: count(1))
    yield Case("simulator", lambda: count(0))


def times(settings):
    """The tests that both pass, in seconds"""

    def total(left_out):
        simulated, cold, warm = runs(settings.quick)
        both = simulated.having("passed") & cold.having("passed")
        names = [name for name in both if not name.startswith(left_out)]
        theirs, first, again = (
            sum(x.tests[n].seconds for n in names) for x in (simulated, cold, warm)
        )
        seconds = {"simulator": theirs, "compiling": first, "from the cache": again}
        row = Row(facts={"tests": len(names), **seconds, "times the simulator's": again / theirs})
        changed = cold.having("passed") ^ warm.having("passed")
        row.failures += [f"{name} has another outcome from the cache" for name in changed]
        return row

    yield Case("all", lambda: total(()))
    yield Case("those that do the same work on both", lambda: total(RESIZED))


def failures(settings):
    """Each test that fails"""

    def explain(name):
        reason = numba_suite.KNOWN_FAILURES.get(name)
        return Row(facts={"why": reason}) if reason else Row(failures=["it is not explained"])

    for name in sorted(map(numba_suite.short_name, runs(settings.quick)[1].having("failed"))):
        yield Case(name, functools.partial(explain, name))


def faults(settings):
    """Each fault that is reported"""
    rules = read_suppressions(numba_suite.KNOWN_FAULTS)
    lines = numba_suite.KNOWN_FAULTS.read_text().splitlines()
    reasons = dict(line.split("  # ") for line in lines if "  # " in line)
    found = Counter()
    for fault in runs(settings.quick)[1].faults:
        place = fault["kind"], fault["file"], fault["line"]
        found[next((str(rule) for rule in rules if rule.covers(*place)), str(place))] += 1

    def explain(rule):
        if rule not in reasons:
            return Row(failures=["it is not explained"])
        return Row(facts={"lines": found[rule], "why": reasons[rule]})

    return [Case(rule, functools.partial(explain, rule)) for rule in sorted(found)]


def goals(outcomes, times, *_):
    passed = outcomes[0].facts["passed"]
    yield f"at least {WANTED_PASSES:,} tests pass: {passed:,}", passed >= WANTED_PASSES
    for row in times:
        ratio = row.facts["times the simulator's"]
        goal = f"at most {WANTED_RATIO} times the simulator's time from the cache, for {row.case}"
        yield f"{goal}: {ratio:.2f}", ratio <= WANTED_RATIO


PAGE = Page({"outcomes": outcomes, "times": times, "failures": failures, "faults": faults}, goals)

if __name__ == "__main__":
    run_page(__file__)
