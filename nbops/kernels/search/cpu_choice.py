"""Which algorithm and block sizes the ``cpu`` device uses when the search is on."""

import functools
import math
from dataclasses import asdict

from nbops import flags
from nbops.kernels.backend import GemmProblem
from nbops.kernels.cpu import config as configs
from nbops.kernels.cpu.config import ConvProblem, CpuConfig, Problem
from nbops.kernels.search import policy
from nbops.kernels.search.requests import ConvRequest, GemmRequest, Request
from nbops.kernels.search.scratch import Scratch, run_on_cpu
from nbops.runtime.cache.store import digest
from nbops.runtime.cpu import threads
from nbops.runtime.devices import CPU, Array
from nbops.runtime.toolchain.compiler import installed_versions
from nbops.tuning import results, search
from nbops.tuning.results import Key, Settings
from nbops.version import device_code_version

_CHOICES_KEPT = 4096
_OPERATIONS = {
    "fused_dconv_drelu_dbn": "fused_backward",
    "fused_scale_bias_relu_conv_bn": "conv_bn",
}


def problem_of(request: Request) -> Problem:
    if isinstance(request, GemmRequest):
        return request.problem
    return ConvProblem(request.geometry, request.dtype)


def is_worth_tuning(problem: Problem) -> bool:
    return len(configs.algorithms(problem)) > 1 and configs.flops(problem) >= configs.SMALL_FLOPS


def code_version() -> str:
    tools = installed_versions(("numba", "llvmlite", "numpy"))  # NumPy brings the BLAS
    return f"{device_code_version('nbops.kernels.cpu.native')}-{digest(tools)[:8]}"


def key_of(request: Request) -> Key:
    import llvmlite.binding as llvm

    device = f"cpu {llvm.get_host_cpu_name()} {threads.count()} threads"
    is_3x3 = isinstance(request, ConvRequest) and request.geometry.r == request.geometry.s == 3
    restriction = " without Winograd" * (is_3x3 and not flags.value("allow_winograd"))
    return Key(f"{request}{restriction}", device, code_version())


class CpuTask(search.Task):
    device = CPU

    def __init__(self, request: Request) -> None:
        self.request = request
        self.key = key_of(request)

    @functools.cached_property
    def scratch(self) -> Scratch:
        return Scratch(self.request, CPU)

    def set_up(self) -> None:
        # Block sizes are run-time arguments, so this compiles all that the search will need.
        first_of_each = {c.algorithm: c for c in configs.candidates(problem_of(self.request))[::-1]}
        for config in first_of_each.values():
            run_on_cpu(self.request, self.scratch.arguments, config)

    def candidates(self) -> list[Settings]:
        return [_settings_of(config) for config in configs.candidates(problem_of(self.request))]

    def check(self, settings: Settings) -> None:
        self.scratch.verify(run_on_cpu(self.request, self.scratch.arguments, CpuConfig(**settings)))

    def calls(self, settings: Settings) -> search.Calls:
        config = CpuConfig(**settings)
        return [functools.partial(run_on_cpu, self.request, self.scratch.arguments, config)]


def for_gemm(problem: GemmProblem, a: Array, b: Array, epoch: policy.Epoch) -> CpuConfig | None:
    def letter(matrix: Array) -> str:
        rows, columns = map(abs, matrix.strides[-2:])
        return "t" if rows < columns and min(matrix.shape[-2:]) > 1 else "n"

    sizes, layout = (problem.m, problem.n, problem.k), letter(a) + letter(b)
    request = GemmRequest(*sizes, problem.dtype.name, layout, math.prod(problem.batch))
    has_no_choice = problem.out_dtype != request.problem.out_dtype
    return None if has_no_choice else choose(request, False, epoch)


def for_conv(
    kernel: str, problem: ConvProblem, asked: bool, epoch: policy.Epoch
) -> CpuConfig | None:
    """One result serves all the modes of a fused kernel, which share their blocking."""
    request = ConvRequest(_OPERATIONS.get(kernel, kernel), problem.geometry, problem.dtype.name)
    return choose(request, asked, epoch)


@functools.lru_cache(_CHOICES_KEPT)
def choose(request: Request, asked: bool, epoch: policy.Epoch) -> CpuConfig | None:
    """The measured config, or None for the default. ``epoch`` is only part of the cache's key."""
    if isinstance(request, GemmRequest):
        policy.offline_file()  # its rows are for GPUs, but a bad setting is reported here too
    if not (policy.is_on(asked) and is_worth_tuning(problem_of(request))):
        return None
    budget = policy.budget()
    for known in dict.fromkeys((request, request.rounded_up())):
        result = results.load(key_of(known))
        if result.measured and (result.finished or not budget):
            break
    else:
        if not budget:
            return None
        result = search.search(CpuTask(request.rounded_up()), budget, search.timer_for(CPU))
    best = result.measured
    return CpuConfig(**best.settings, source="measured") if best else None


def _settings_of(config: CpuConfig) -> Settings:
    return {name: value for name, value in asdict(config).items() if name != "source"}
