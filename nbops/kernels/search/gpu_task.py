"""One tiled launch of a request, as a task for the search."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.host.code import kernel_version
from nbops.kernels.cuda.host.plan import Plan, Step
from nbops.kernels.cuda.host.product import Product
from nbops.kernels.cuda.host.tiled import tile_order
from nbops.kernels.search import cost, gpu_trials, requests, self_test
from nbops.kernels.search.gpu_trials import plan_of, products_of
from nbops.kernels.search.requests import Request, settings_of, with_tuples
from nbops.kernels.search.scratch import Scratch
from nbops.runtime.cache.store import digest
from nbops.runtime.devices import Array
from nbops.runtime.devices.gpu import GpuDevice
from nbops.runtime.devices.gpu_specs import GpuSpec
from nbops.runtime.toolchain.compiler import installed_versions
from nbops.tuning import results
from nbops.tuning.results import Key, Settings
from nbops.tuning.search import Calls, Rejected, Task
from nbops.tuning.workers import Job

_SHORTLIST = 32
# The model is surest about small differences, so the shortlist goes to unlike configs.
_PIPELINES_PER_SHAPE = 2
_SPLITS_PER_PIPELINE = 2
_BANDS = (1, 4, 8, 16)
_MOST_COPIES = 16


def device_identity(spec: GpuSpec) -> str:
    return f"{spec.name} {spec.arch} {spec.sms} SMs"


def key_of(request: Request, product: str, spec: GpuSpec) -> Key:
    problem = str(request) if product == request.operation else f"{request}: {product}"
    return Key(problem, device_identity(spec), code_version())


def code_version() -> str:
    return f"{kernel_version()}-{digest(installed_versions())[:8]}"


def config_of(settings: Settings, source: str) -> TileConfig:
    return TileConfig(**with_tuples(settings), source=source)


def hints(request: Request, product: Product, spec: GpuSpec) -> list[TileConfig]:
    """What was fastest on this GPU with other versions of the kernels, if these can run it."""
    key = key_of(request, product.name, spec)
    configs = results.hints(key, functools.partial(config_of, source="measured"))
    return [config for config in configs if not cost.why_not(product, config, spec)]


def compile_ahead(request: Any, spec: Any, product: str, settings: Settings) -> None:
    """Compile and link a candidate into the disk cache, in a worker process."""
    gpu, forced = GpuSpec(**with_tuples(spec)), {product: config_of(settings, "model")}
    plan, _ = plan_of(requests.from_json(request), gpu, forced)
    for step in _steps_of(plan, product):
        _ = step.code(gpu).resources


class GpuTask(Task):
    """Tunes one launch. It times the whole call, so repacking and the other launches count."""

    device: GpuDevice
    config_of = staticmethod(config_of)

    def __init__(self, request: Request, product: str, device: GpuDevice, spec: GpuSpec) -> None:
        self.request = request
        self.device = device
        self.spec = spec  # the device's own, or that of the GPU which the emulator stands for
        self.key = key_of(request, product, spec)
        self.name = product

    @functools.cached_property
    def product(self) -> Product:
        return products_of(self.request, self.spec)[self.name]

    @functools.cached_property
    def scratch(self) -> Scratch:
        return Scratch(self.request, self.device)

    def set_up(self) -> None:
        if self.device.is_hardware:
            # No candidate may hang the GPU in a loop that has not yet proved itself there.
            while failed := self._newly_failed():
                self.spec = replace(self.spec, failed=(*self.spec.failed, *failed))
            _ = self.scratch

    def _newly_failed(self) -> set[str]:
        """The loops and features of the shortlist that are found wrong."""
        configs = [config.avoiding(self.spec.failed) for config in self._shortlist()]
        checks = [self_test.failed_check(self.device, self.product, each) for each in configs]
        return {check.suspect for check in checks if check} - {*self.spec.failed}

    def candidates(self) -> list[Settings]:
        return list(map(settings_of, self._shortlist()))

    def _shortlist(self) -> list[TileConfig]:
        default, *others = itertools.islice(self._varied(), _SHORTLIST)
        earlier = hints(self.request, self.product, self.spec)
        return list(dict.fromkeys([default, *earlier, *others]))

    def variants(self, settings: Settings) -> Iterator[Settings]:
        """Other tile orders and splits, which are arguments of code that is already compiled."""
        leader = config_of(settings, "model")
        order = tile_order(self.product, leader)
        if order.tiles.value > order.tiles_m:  # one column of tiles has just one order
            for band in {min(band, order.tiles_m) for band in _BANDS} - {order.band_height}:
                yield settings_of(replace(leader, band=band))
        for config in cost.by_model(self.product, self.spec):
            is_sibling = replace(config, split_k=leader.split_k, band=leader.band) == leader
            if is_sibling and not cost.why_not(self.product, config, self.spec):
                yield settings_of(config)

    def compile_job(self, settings: Settings) -> Job:
        arguments = asdict(self.request), asdict(self.spec), self.name, settings
        compiled = settings | {"band": 0, "split_k": settings["split_k"] > 1}
        kind = self.key.problem if self.name != "gemm" else self.key.problem.partition(" M=")[0]
        identity = digest([kind, self.spec.arch, compiled])
        return Job(identity, f"{__name__}:{compile_ahead.__name__}", arguments)

    def check(self, settings: Settings) -> None:
        config = config_of(settings, "model")
        if self.device.is_hardware:
            check(self.scratch, self.name, config, self.device, self.spec)
        else:
            small = self.request.shrunk(config.tile, config.stages)
            _check_emulated(small, self.name, config, self.device)

    def calls(self, settings: Settings) -> Calls:
        forced = {self.name: config_of(settings, "model")}
        plan, _ = plan_of(self.request, self.spec, forced)
        launch = functools.partial(gpu_trials.launch_all, plan.launchers(self.device))
        workspace = gpu_trials.allocate(plan, self.device)
        return [functools.partial(launch, [*copy, *workspace]) for copy in self._copies]

    @functools.cached_property
    def _copies(self) -> list[list[Array]]:
        """Enough sets of inputs that each has left L2 by its next turn."""
        arrays = self.scratch.arrays
        wanted = 1 + 2 * self.spec.l2_bytes // sum(array.nbytes for array in arrays)
        count = min(wanted, _MOST_COPIES)
        return [arrays, *([array.copy() for array in arrays] for _ in range(count - 1))]

    def _varied(self) -> Iterator[TileConfig]:
        pipelines: dict[Any, Counter[Any]] = {}

        def is_fresh(config: TileConfig) -> bool:
            splits = pipelines.setdefault((config.loop, config.tile[:2], config.warps), Counter())
            pipeline = config.tile[2], config.stages, config.cluster
            if pipeline not in splits and len(splits) == _PIPELINES_PER_SHAPE:
                return False
            if splits[pipeline] == _SPLITS_PER_PIPELINE or cost.why_not(
                self.product, config, self.spec
            ):
                return False
            splits[pipeline] += 1
            return True

        return filter(is_fresh, cost.by_model(self.product, self.spec))


@functools.cache
def _check_emulated(request: Request, product: str, config: TileConfig, device: GpuDevice) -> None:
    """Cached, as many large requests shrink to the same small one."""
    check(Scratch(request, device), product, config, device, device.spec)


def check(
    scratch: Scratch, product: str, config: TileConfig, device: GpuDevice, spec: GpuSpec
) -> None:
    """Raises ``Rejected`` if the config spills or is wrong."""
    plan, result = plan_of(scratch.request, spec, {product: config})
    for step in _steps_of(plan, product):
        if flaw := step.code(device.spec).flaw:
            raise Rejected(flaw)
    gpu_trials.verify(plan, result, scratch, device)


def _steps_of(plan: Plan, product: str) -> list[Step]:
    return [step for step in plan.steps if step.name in (product, f"{product}_reduce")]
