"""Which algorithm and block sizes the ``cpu`` device uses when the search is on."""

import functools
import math

from nbops import flags
from nbops.kernels.cpu import config as configs
from nbops.kernels.cpu.config import CpuConfig, Problem
from nbops.kernels.operations.schema import Arrays, Operation
from nbops.kernels.problems import GemmProblem
from nbops.kernels.search import policy
from nbops.kernels.search.requests import ConvRequest, GemmRequest, Request, settings_of
from nbops.kernels.search.scratch import Scratch, call_on_cpu, run_on_cpu
from nbops.runtime.cache.store import digest
from nbops.runtime.cpu import threads
from nbops.runtime.devices import CPU
from nbops.runtime.toolchain.compiler import installed_versions
from nbops.tuning import results, search
from nbops.tuning.results import Key, Settings
from nbops.version import device_code_version

_CHOICES_KEPT = 4096


def is_worth_tuning(problem: Problem) -> bool:
    return len(configs.algorithms(problem)) > 1 and not configs.is_small(problem)


def code_version() -> str:
    tools = installed_versions(("numba", "llvmlite", "numpy"))  # NumPy brings the BLAS
    return f"{device_code_version('nbops.kernels.cpu.native')}-{digest(tools)[:8]}"


def key_of(request: Request) -> Key:
    import llvmlite.binding as llvm

    device = f"cpu {llvm.get_host_cpu_name()} {threads.count()} threads"
    is_3x3 = isinstance(request, ConvRequest) and request.geometry.r == request.geometry.s == 3
    restriction = " without Winograd" * (is_3x3 and not flags.value("allow_winograd"))
    return Key(f"{request}{restriction}", device, code_version())


def config_of(settings: Settings, source: str = "measured") -> CpuConfig:
    return CpuConfig(**settings, source=source)


class CpuTask(search.Task):
    device = CPU
    config_of = staticmethod(config_of)

    def __init__(self, request: Request) -> None:
        self.request = request
        self.key = key_of(request)

    @functools.cached_property
    def scratch(self) -> Scratch:
        return Scratch(self.request, CPU)

    def set_up(self) -> None:
        # Block sizes are run-time arguments, so this compiles all that the search will need.
        first_of_each = {c.algorithm: c for c in configs.candidates(self.request.problem)[::-1]}
        for config in first_of_each.values():
            run_on_cpu(self.request, self.scratch.arguments, config)

    def candidates(self) -> list[Settings]:
        default, *others = configs.candidates(self.request.problem)
        return list(map(settings_of, dict.fromkeys([default, *_hints(self.request), *others])))

    def check(self, settings: Settings) -> None:
        self.scratch.verify(run_on_cpu(self.request, self.scratch.arguments, CpuConfig(**settings)))

    def calls(self, settings: Settings) -> search.Calls:
        return [call_on_cpu(self.request, self.scratch.arguments, CpuConfig(**settings))]


def for_call(
    operation: Operation, problem: Problem, layouts: Arrays, asked: bool, epoch: policy.Epoch
) -> CpuConfig | None:
    """The tuned config of a call, if any. One result serves all the modes of a fused kernel."""
    if not isinstance(problem, GemmProblem):
        request = ConvRequest(operation.name, problem.geometry, problem.dtype.name)
        return choose(request, asked, epoch)
    sizes = problem.m, problem.n, problem.k
    layout = "".join(_letter(*layouts[name][:2]) for name in "ab")
    plain = GemmRequest(*sizes, problem.dtype.name, layout, math.prod(problem.batch))
    return choose(plain, asked, epoch) if problem.out_dtype == plain.problem.out_dtype else None


def _letter(shape: tuple[int, ...], strides: tuple[int, ...]) -> str:
    rows, columns = map(abs, strides[-2:])
    return "t" if rows < columns and min(shape[-2:]) > 1 else "n"


@functools.lru_cache(_CHOICES_KEPT)
def choose(request: Request, asked: bool, epoch: policy.Epoch) -> CpuConfig | None:
    """The measured config, or None for the default. ``epoch`` is only part of the cache's key."""
    if isinstance(request, GemmRequest):
        policy.offline_file()  # its rows are for GPUs, but a bad setting is reported here too
    if not (policy.is_on(asked) and is_worth_tuning(request.problem)):
        return None
    budget = policy.budget()
    for known in dict.fromkeys((request, request.rounded_up())):
        result = results.load(key_of(known))
        if result.measured and (result.finished or not budget):
            break
    else:
        if not budget:
            return next(iter(_hints(request) + _hints(request.rounded_up())), None)
        result = search.search(CpuTask(request.rounded_up()), budget, search.timer_for(CPU))
    best = result.measured
    return config_of(best.settings) if best else None


def _hints(request: Request) -> list[CpuConfig]:
    """What was fastest on this processor with other versions of the kernels."""
    found = results.hints(key_of(request), config_of)
    return [each for each in found if each.algorithm in configs.algorithms(request.problem)]
