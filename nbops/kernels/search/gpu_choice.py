"""Which config a tiled launch gets, on a GPU or the emulator."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbops.errors import NbopsWarning
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.host import space
from nbops.kernels.cuda.host.code import code_of, kernel_version
from nbops.kernels.cuda.host.plan import Chooser
from nbops.kernels.cuda.host.product import Product
from nbops.kernels.search import cost, gpu_task, policy, self_test
from nbops.kernels.search.gpu_task import GpuTask
from nbops.kernels.search.offline.rows import OfflineRow, Origin, PartialConfig
from nbops.kernels.search.requests import ConvRequest, GemmRequest, Request, precision_of
from nbops.runtime.devices.gpu import GpuDevice
from nbops.runtime.devices.gpu_specs import GpuSpec
from nbops.tuning import results, search

_MOST_TILES_TRIED = 4  # each costs a compile


def origin_of(spec: GpuSpec) -> Origin:
    return Origin(gpu_task.device_identity(spec), kernel_version())


def chooser(
    device: GpuDevice | None,
    convolution: ConvRequest | None = None,
    exhaustive_search: bool = False,
    compiles: bool = False,
) -> Chooser:
    """The function by which a plan picks configs. A GEMM's request is read from its product.

    If it ``compiles``, a config whose machine code is flawed gives way to the next.
    """
    choose: Chooser = _Choice(device, convolution, exhaustive_search)
    if compiles:
        choose = functools.partial(soundest, choose)
    return self_test.checked(device, choose) if device and device.is_hardware else choose


def soundest(choose: Chooser, product: Product, spec: GpuSpec) -> TileConfig:
    """The first config that ptxas neither spills nor slows, or else the one that spills least.

    Only ptxas can tell: the model's registers are estimates, and know nothing of a user's function.
    """
    spills = {}
    for config in itertools.islice(_tiles_in_turn(choose, product, spec), _MOST_TILES_TRIED):
        code = code_of(space.trial_kernel(product, config, spec), product.name, spec.arch)
        if code.flaw is None:
            return config
        spills[config] = math.inf if code.is_serialised else code.resources.spill_bytes
    return min(spills, key=spills.__getitem__)


def _tiles_in_turn(choose: Chooser, product: Product, spec: GpuSpec) -> Iterator[TileConfig]:
    """The choice, then the model's best with ever fewer sums for a thread to hold."""
    yield (last := choose(product, spec))
    for config in cost.ranked(product, spec):
        if space.sum_registers(product, config) < space.sum_registers(product, last):
            yield (last := config)


@dataclass(frozen=True)
class _Choice:
    """In order of rank:

    1. the file's row, if it was measured on this device with these kernels;
    2. a measured result in the cache;
    3. the file's row, if it is modelled or Paddle's;
    4. a timed search, if the budget is not 0 and there is a GPU to run on;
    5. a result that was measured with another version of the kernels;
    6. the model's choice, which the emulator checks.
    """

    device: GpuDevice | None
    convolution: ConvRequest | None
    exhaustive_search: bool

    def __call__(self, product: Product, spec: GpuSpec) -> TileConfig:
        file = policy.offline_file() if product.name == "gemm" else None
        if not policy.is_on(self.exhaustive_search):
            return cost.best_by_model(product, spec)
        request, here = self._request(product), origin_of(spec)
        row = None
        if file is not None and isinstance(request, GemmRequest) and request.batches == 1:
            row = file.lookup(request, here)
        place = f"{file.path}, line {row.line}" if file and row else ""

        if row is not None and row.milliseconds and row.origin == here:
            return _from_row(row, place, product, spec)
        if measured := self._stored(request, product, spec):
            return measured
        if row is not None and row.milliseconds and row.origin:
            made = f"{row.origin.device} with kernel version {row.origin.kernel_version}"
            message = f"{file and file.path} has rows timed on {made}; here they count as untimed"
            warnings.warn(message, NbopsWarning, stacklevel=2)
            row = None if self._can_time() else row
        if row is not None:
            return _from_row(row, place, product, spec)
        known = dict.fromkeys((request, request.rounded_up()))
        hints = [hint for each in known for hint in gpu_task.hints(each, product, spec)]
        searched = self._searched(request, product, spec) if self._can_time() or not hints else None
        return searched or next(iter(hints), None) or cost.best_by_model(product, spec)

    def _request(self, product: Product) -> Request:
        if self.convolution:
            return self.convolution
        layout = ("n" if product.a.k_major else "t") + ("t" if product.b.k_major else "n")
        precision = precision_of(product.dtype, product.tf32)
        return GemmRequest(product.m, product.n, product.k, precision, layout, product.batches)

    def _can_time(self) -> bool:
        return bool(self.device and policy.budget() and search.timer_for(self.device))

    def _stored(self, request: Request, product: Product, spec: GpuSpec) -> TileConfig | None:
        for known in dict.fromkeys((request, request.rounded_up())):
            result = results.load(gpu_task.key_of(known, product.name, spec))
            if result.measured and (result.finished or not self._can_time()):
                return _if_legal(result.measured, product, spec)
        return None

    def _searched(self, request: Request, product: Product, spec: GpuSpec) -> TileConfig | None:
        if self.device is None or not policy.budget():
            return None
        if isinstance(request, GemmRequest) and not request.fits_a_gpu:
            return None  # a broadcast operand that would be too large as scratch data
        timer = search.timer_for(self.device)
        task = GpuTask(request.rounded_up() if timer else request, product.name, self.device, spec)
        try:
            best = search.search(task, policy.budget(), timer).best
        except MemoryError:
            message = f"there is no memory for the scratch data to tune {request}"
            warnings.warn(f"{message}; the cost model chooses", NbopsWarning, stacklevel=2)
            return None
        return _if_legal(best, product, spec) if best else None


def _if_legal(trial: results.Trial, product: Product, spec: GpuSpec) -> TileConfig | None:
    """The call's own epilogue may rule out what suited the plain product."""
    config = gpu_task.config_of(trial.settings, "model" if trial.seconds is None else "measured")
    return None if cost.why_not(product, config, spec) else config


def _from_row(row: OfflineRow, place: str, product: Product, spec: GpuSpec) -> TileConfig:
    if exact := row.config:
        reason = cost.why_not(product, exact, spec)
        if reason is None:
            return exact
        message = f"{place}: {exact} cannot be used, as {reason}; the nearest config is"
        warnings.warn(f"{message} used instead", NbopsWarning, stacklevel=2)
    return nearest_config(row.partial_config, product, spec)


def nearest_config(wanted: PartialConfig, product: Product, spec: GpuSpec) -> TileConfig:
    """The legal config nearest to an offline row: by tile, then depth, stages and the model."""

    def octaves(have: int, want: int | None) -> float:
        return abs(math.log2(have / want)) if want else 0.0

    def distance(config: TileConfig) -> tuple[float, ...]:
        tile = octaves(config.tile[0], wanted.tile_m) + octaves(config.tile[1], wanted.tile_n)
        return tile, octaves(config.tile[2], wanted.tile_k), octaves(config.stages, wanted.stages)

    unsplit = [config for config in cost.by_model(product, spec) if config.split_k == 1]
    legal = (c for c in sorted(unsplit, key=distance) if not cost.why_not(product, c, spec))
    config = next(legal)
    split_k = min(wanted.split_k, -(-product.k // config.tile[2]))
    while cost.why_not(product, replace(config, split_k=split_k), spec):
        split_k //= 2
    return replace(config, split_k=split_k, band=wanted.band, source="file")
