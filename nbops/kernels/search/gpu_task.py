"""One tiled launch of a request, as a task for the search."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

from nbops.kernels.cuda import conv, first_contact, resunit, space
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.gemm import plan_gemm
from nbops.kernels.cuda.kernel import kernel_version
from nbops.kernels.cuda.plan import Chooser, Plan, Step
from nbops.kernels.cuda.product import Product, tile_order
from nbops.kernels.search import cost, requests
from nbops.kernels.search.requests import Request, with_tuples
from nbops.kernels.search.scratch import Scratch, arrays_of, bits
from nbops.runtime.compiler import installed_versions
from nbops.runtime.devices import Array
from nbops.runtime.gpu import GpuDevice, Launcher
from nbops.runtime.gpu_specs import GpuSpec
from nbops.runtime.store import digest
from nbops.tuning.results import Key, Settings
from nbops.tuning.search import Calls, Rejected, Task
from nbops.tuning.workers import Job

PLANNERS: dict[str, Callable[..., Any]] = {
    "gemm": plan_gemm,
    "conv2d": conv.plan_conv2d,
    "conv2d_dgrad": conv.plan_dgrad,
    "conv2d_wgrad": conv.plan_wgrad,
    "conv_bn": resunit.plan_conv_bn,
    "fused_backward": resunit.plan_fused_backward,
}

_SHORTLIST = 32
# The model is surest about small differences, so the shortlist goes to unlike configs.
_PIPELINES_PER_SHAPE = 2
_SPLITS_PER_PIPELINE = 2
_BANDS = (1, 4, 8, 16)
_MOST_COPIES = 16
_POISON = 0x7F  # repeated, a NaN or a number that no sum of the scratch data comes near


def device_identity(spec: GpuSpec) -> str:
    return f"{spec.name} {spec.arch} {spec.sms} SMs"


def key_of(request: Request, product: str, spec: GpuSpec) -> Key:
    problem = str(request) if product == request.operation else f"{request}: {product}"
    return Key(problem, device_identity(spec), code_version())


def code_version() -> str:
    return f"{kernel_version()}-{digest(installed_versions())[:8]}"


def settings_of(config: TileConfig) -> Settings:
    fields = asdict(config)
    del fields["source"]
    return {name: list(v) if isinstance(v, tuple) else v for name, v in fields.items()}


def config_of(settings: Settings, source: str) -> TileConfig:
    return TileConfig(**with_tuples(settings), source=source)


def planned(request: Request, spec: GpuSpec, choose: Chooser) -> tuple[Plan, Any]:
    """The plan, and the result with views in place of arrays."""
    plan = Plan(spec, choose)
    arguments = request.arguments(lambda shape, dtype: plan.input("scratch", shape, dtype))
    return plan, PLANNERS[request.operation](plan, **arguments)


def plan_of(
    request: Request, spec: GpuSpec, forced: dict[str, TileConfig] | None = None
) -> tuple[Plan, Any]:
    """With the model's config for each product but the ``forced`` ones."""

    def choose(product: Product, spec: GpuSpec) -> TileConfig:
        return (forced or {}).get(product.name) or cost.best_by_model(product, spec)

    return planned(request, spec, choose)


def products_of(request: Request, spec: GpuSpec) -> dict[str, Product]:
    steps = plan_of(request, spec)[0].steps
    return {step.product.name: step.product for step in steps if step.product}


def compile_ahead(request: Any, spec: Any, product: str, settings: Settings) -> None:
    """A worker's job. Asking for the resources links the code, and so caches that too."""
    gpu, forced = GpuSpec(**with_tuples(spec)), {product: config_of(settings, "model")}
    plan, _ = plan_of(requests.from_json(request), gpu, forced)
    for step in _steps_of(plan, product):
        _ = step.code(gpu).resources


class GpuTask(Task):
    """Times the whole call, so that repacking and the effect on other launches both count."""

    device: GpuDevice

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
            loops = space.loops_for(self.product, self.spec)
            failed = [loop for loop in loops if first_contact.failure_of(self.device, loop)]
            self.spec = replace(self.spec, failed_loops=(*self.spec.failed_loops, *failed))
            _ = self.scratch

    def candidates(self) -> list[Settings]:
        return [settings_of(config) for config in itertools.islice(self._varied(), _SHORTLIST)]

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
        launchers, workspace = _launchers(plan, self.device), _allocate(plan, self.device)
        return [functools.partial(_launch, launchers, [*copy, *workspace]) for copy in self._copies]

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
            pipeline = config.tile[2], config.stages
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
        if spilled := step.code(device.spec).resources.spill_bytes:
            raise Rejected(f"it spills {spilled} bytes of registers")
    workspace = _allocate(plan, device)
    for array in workspace:
        array.reshape(-1).view("u1").fill(_POISON)
    arrays = [*scratch.arrays, *workspace]
    _launch(_launchers(plan, device), arrays)
    outputs = [arrays[view.index] for view in arrays_of(result)]
    for output in outputs:
        if (bits(output) == int.from_bytes([_POISON] * output.itemsize)).any():
            raise Rejected("it leaves part of a result unwritten")
    scratch.verify(outputs)


def _steps_of(plan: Plan, product: str) -> list[Step]:
    return [step for step in plan.steps if step.name in (product, f"{product}_reduce")]


def _launchers(plan: Plan, device: GpuDevice) -> list[Launcher]:
    return [device.prepare(step.launch(device.spec)) for step in plan.steps]


def _allocate(plan: Plan, device: GpuDevice) -> list[Array]:
    return [device.empty(view.shape, view.dtype) for view in plan.allocations]


def _launch(launchers: list[Launcher], arrays: list[Array]) -> None:
    for launch in launchers:
        launch(arrays)
