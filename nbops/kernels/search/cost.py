"""The cost model of a GPU config's run time. It ranks configs; it is not a measurement.

All candidates are scored at once, so most quantities below are arrays with one entry for each.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from nbops.dtypes import FLOAT64, accumulator
from nbops.errors import DeviceError
from nbops.kernels.cuda.config import LOOPS, TileConfig
from nbops.kernels.cuda.device.layouts import Matrix
from nbops.kernels.cuda.device.shared_tile import WIDEST_SWIZZLE
from nbops.kernels.cuda.host import space
from nbops.kernels.cuda.host.product import Product
from nbops.kernels.isa import CHUNK
from nbops.runtime.devices.gpu_specs import REGISTERS_PER_SM, GpuSpec

_SCHEDULERS = 4  # per multiprocessor, each with one tensor core and one instruction a clock
_SHARED_BYTES_PER_CLOCK = 128  # per multiprocessor: 32 banks of 4 bytes
_L2_BYTES_PER_CLOCK = 64  # the most that one multiprocessor can draw
_L2_OVER_DRAM = 2.5  # what the published GEMM rates of A100 and H100 need at their tile sizes
_L2_RATE_PER_SM = 35e9  # consumer GPUs have slow DRAM, but an L2 that scales with the chip
_L2_USABLE = 0.5  # a partitioned L2 keeps a copy of shared data in each half
_LATENCY = 0.6e-6  # a DRAM access: some 900 clocks
_LOADED_LATENCY = 1e-6  # the same behind the queues of a kernel that is streaming
_BARRIER_CLOCKS = 40  # a barrier, and the refill of the pipelines behind it
_LAUNCH = 3e-6  # the gap that a dependent launch adds
_MMA_SHARE_ON_HOPPER = 0.63  # of the wgmma rate
_LONE_WARP_RATE = 0.5  # instructions a clock, with no other warp to fill the gaps

# Instructions per thread, roughly as in the machine code.
_PER_MATRIX_CHUNK = 3
_PER_PATCH_CHUNK = 8
_PER_TRANSFORMED_ELEMENT = 4.5
_PER_STORED_ELEMENT = 3
_PER_REDUCED_ELEMENT = 12

# Registers per thread are fitted to what ptxas uses; bench/machine_code.py checks for spills.
_MOST_REGISTERS = 255


def by_model(product: Product, spec: GpuSpec) -> list[TileConfig]:
    """The space, fastest first, less what cannot fit. ``why_not`` may still reject some."""
    configs = list(space.candidates(product, spec))
    seconds = modelled_seconds(product, configs, spec)
    fitting = [configs[i] for i in np.argsort(seconds, kind="stable")[: np.isfinite(seconds).sum()]]
    if all(why_not(product, config, spec) for config in fitting):
        # Registers are only estimated, and even a spill is better than no kernel.
        return sorted(configs, key=lambda config: (sum(config.tile), -config.split_k))
    return fitting


def ranked(product: Product, spec: GpuSpec) -> Iterator[TileConfig]:
    """The legal configs, fastest first."""
    return (config for config in by_model(product, spec) if not why_not(product, config, spec))


def best_by_model(product: Product, spec: GpuSpec) -> TileConfig:
    for config in ranked(product, spec):
        return config
    raise DeviceError(f"no config for {product.name} in {product.dtype} fits {spec.name}")


def why_not(product: Product, config: TileConfig, spec: GpuSpec) -> str | None:
    try:
        return space.rejection(product, config, spec)
    except ValueError as error:  # a workspace too large to index
        return str(error)


def modelled_seconds(product: Product, configs: Sequence[TileConfig], spec: GpuSpec) -> np.ndarray:
    """Infinite for a config that would spill, or that no multiprocessor can hold."""
    model = _Model(product, configs, spec)
    # Neither limit hides the other completely.
    overlapped = _soft_max(3, model.on_chip_seconds(), model.dram_bytes() / spec.bytes_per_second)
    return np.where(model.fits, overlapped + model.second_launch_seconds(), np.inf)


def _soft_max(sharpness: int, *limits: np.ndarray) -> np.ndarray:
    return np.sum(np.power(limits, sharpness), axis=0) ** (1 / sharpness)


def _clock(spec: GpuSpec) -> float:
    float32_lanes = 64 if spec.capability <= 80 else 128  # per multiprocessor
    return spec.float32_flops / (2 * float32_lanes * spec.sms)


class _Model:
    def __init__(self, product: Product, configs: Sequence[TileConfig], spec: GpuSpec) -> None:
        self.product, self.spec, self.clock = product, spec, _clock(spec)
        table = [
            (*c.tile, *c.warps, c.stages, c.split_k, c.band, LOOPS.index(c.loop)) for c in configs
        ]
        columns = np.array(table, float).T
        self.tile_m, self.tile_n, self.tile_k, self.warps_m, self.warps_n = columns[:5]
        self.stages, split_k, self.band, loop = columns[5:]
        self.scalar, self.specialised = loop == LOOPS.index("fma"), loop == LOOPS.index("wgmma")
        self.itemsize, self.sum_size = product.dtype.itemsize, accumulator(product.dtype).itemsize
        self.warps, self.area = self.warps_m * self.warps_n, self.tile_m * self.tile_n

        self.steps = np.ceil(product.k / split_k / self.tile_k)
        self.splits = np.ceil(product.k / (self.steps * self.tile_k))
        self.tiles_m = np.ceil(product.m / self.tile_m)
        self.tiles_n = np.ceil(product.n / self.tile_n)
        self.units = product.batches * self.tiles_m * self.tiles_n * self.splits
        self.per_sm = np.ceil(self.units / spec.sms)  # the busiest one's share: whole waves

        # Per step: the elements of each operand's tile, times the arrays that it is made from.
        self.sides = [
            (side, extent * self.tile_k * len(side.data))
            for side, extent in ((product.a, self.tile_m), (product.b, self.tile_n))
        ]
        self.stage_bytes = sum(elements for _, elements in self.sides) * self.itemsize
        self.fetched = getattr(product.epilogue, "inputs", ())
        capacity = self._blocks_per_sm()
        self.fits = capacity >= 1
        self.resident = np.clip(capacity, 1, self.per_sm)

    def _blocks_per_sm(self) -> np.ndarray:
        spec, threads = self.spec, 32 * self.warps
        sums = self.area * self.sum_size / 4 / threads
        registers = sums + np.maximum(self._loop_registers(), self._epilogue_registers())
        by_shared = spec.shared_per_block // (self.stages * self.stage_bytes)
        by_registers = (registers <= _MOST_REGISTERS) * REGISTERS_PER_SM // (threads * registers)

        # wgmma's block takes the whole register file. With 128 sums, it has no room for fusion.
        fused = any(side.transform for side, _ in self.sides) or self.product.finisher is not None
        by_registers = np.where(self.specialised, (sums <= 64) | (not fused), by_registers)
        return np.minimum.reduce([by_shared, by_registers, spec.threads_per_sm // threads])

    def _loop_registers(self) -> np.ndarray:
        """Beside the sums: two sets of fragments, and what the loaders keep from step to step."""
        registers = (self.tile_m / self.warps_m + self.tile_n / self.warps_n) / 2 + 24
        for side, elements in self.sides:
            chunks = elements * self.itemsize / CHUNK / (32 * self.warps)
            registers += chunks * (1 if isinstance(side.layout, Matrix) else 3)
            if side.transform:  # three or four coefficients for each of a chunk's 8 channels
                row_bytes = elements / len(side.data) / self.tile_k * self.itemsize
                panels = 2 if side.k_major else np.ceil(row_bytes / WIDEST_SWIZZLE)
                registers += 8 + (16 + 8 * len(side.data)) * panels
        return registers

    def _epilogue_registers(self) -> int:
        """Beside the sums: inputs on their way, and each batch norm's vectors and totals."""
        if self.product.finisher is None:
            return 40
        return 128 + 12 * len(self.fetched)

    def on_chip_seconds(self) -> np.ndarray:
        """A block is busy or it waits, and waits overlap only with the other resident blocks."""
        issue = _SCHEDULERS * self.clock
        copying, transforming = self._loader_instructions()
        producing = (copying + transforming) / (issue * _LONE_WARP_RATE)
        issuing = (copying + transforming + self._multiply_instructions()) / issue
        step = _soft_max(
            6,
            self._multiply_seconds(),
            self._shared_bytes() / (_SHARED_BYTES_PER_CLOCK * self.clock),
            self.stage_bytes / self._l2_rate(),
            np.where(self.specialised, producing, issuing),
            _LOADED_LATENCY / (self._steps_ahead() * self.resident),
        )
        # Before each barrier, the multistage loop transforms a stage and multiplies nothing.
        step += (
            ~self.specialised
            * (_BARRIER_CLOCKS / self.clock + transforming / issue)
            / self.resident
        )

        # A persistent block loads the next tile early, unless it must drain for a transform.
        starts = np.where(self.specialised & (transforming == 0), 1, self.per_sm / self.resident)
        tile = self.steps * step + self._epilogue_seconds() / self.resident
        return self.per_sm * tile + starts * _LATENCY

    def _steps_ahead(self) -> np.ndarray:
        if self.spec.capability < 80:  # without cp.async, a copy waits for its own load
            return np.ones_like(self.stages)
        return self.stages - 1 - self.specialised  # wgmma holds one stage while reading the next

    def _multiply_seconds(self) -> np.ndarray:
        spec = self.spec
        share = np.where(self.specialised | (spec.capability != 90), 1, _MMA_SHARE_ON_HOPPER)
        plain = spec.float64_flops if self.product.dtype == FLOAT64 else spec.float32_flops
        rate = np.where(self.scalar, plain, share * spec.tensor_flops * 2 / self.itemsize)
        manned = np.minimum(self.warps * self.resident / _SCHEDULERS, 1)
        return 2 * self.area * self.tile_k * spec.sms / (rate * manned)

    def _read_back_bytes(self) -> np.ndarray:
        readers_of_b = np.where(self.specialised, self.tile_m / 64, self.warps_m)  # per warpgroup
        elements = (self.tile_m * self.warps_n + self.tile_n * readers_of_b) * self.tile_k
        return elements * self.itemsize

    def _shared_bytes(self) -> np.ndarray:
        rewritten = sum(n + n / len(side.data) for side, n in self.sides if side.transform)
        return self.stage_bytes + self._read_back_bytes() + rewritten * self.itemsize

    def _multiply_instructions(self) -> np.ndarray:
        """For whole warps. An ldmatrix reads 512 bytes, and an mma covers 16x8 by 32 bytes."""
        terms, read = self.area * self.tile_k, self._read_back_bytes()
        with_tensor_cores = terms * self.itemsize / (16 * 8 * 32) + read / 512
        return np.where(self.scalar, terms / 32 + read / 64, with_tensor_cores)

    def _loader_instructions(self) -> tuple[np.ndarray, np.ndarray]:
        """For whole warps: to copy one stage, and to transform it."""
        copying, transforming = np.zeros_like(self.area), np.zeros_like(self.area)
        for side, elements in self.sides:
            is_matrix = isinstance(side.layout, Matrix)
            per_chunk = _PER_MATRIX_CHUNK if is_matrix else _PER_PATCH_CHUNK
            by_tma = self.specialised & is_matrix & (side.transform is None)
            copying += ~by_tma * elements * self.itemsize / CHUNK * per_chunk / 32
            if side.transform:
                transforming += elements * _PER_TRANSFORMED_ELEMENT / 32
        return copying, transforming

    def _l2_rate(self) -> np.ndarray:
        spec = self.spec
        total = max(_L2_OVER_DRAM * spec.bytes_per_second, _L2_RATE_PER_SM * spec.sms)
        return np.minimum(
            total / np.minimum(self.units, spec.sms), _L2_BYTES_PER_CLOCK * self.clock
        )

    def _epilogue_seconds(self) -> np.ndarray:
        product = self.product
        per_element = _PER_REDUCED_ELEMENT if product.finisher else _PER_STORED_ELEMENT
        stored = np.where(self.splits > 1, self.sum_size, product.epilogue.dtype.itemsize)
        real = np.minimum(self.tile_m, product.m) * np.minimum(self.tile_n, product.n)
        clocks = np.maximum.reduce(
            [
                self.area * per_element / (32 * np.minimum(self.warps, _SCHEDULERS)),
                2 * self.area * self.sum_size / _SHARED_BYTES_PER_CLOCK,
                real * stored * (1 + len(self.fetched)) / _L2_BYTES_PER_CLOCK,
            ]
        )
        # A warp finishes 16 short rows at a time, and waits for each slab's inputs.
        width = product.epilogue.row_bytes / product.epilogue.dtype.itemsize
        slabs = self.tile_m / self.warps_m / 16 * np.ceil(self.tile_n / self.warps_n / width)
        return clocks / self.clock + slabs * _LATENCY * bool(self.fetched)

    def dram_bytes(self) -> np.ndarray:
        """Each array once, and again whenever the tile order has let it fall out of L2."""
        product, room = self.product, _L2_USABLE * self.spec.l2_bytes
        a, b = (sum(view.nbytes for view in side.data) for side, _ in self.sides)
        rest = sum(view.nbytes for view in (product.epilogue.out, *self.fetched))
        # The blocks that run together cover a band's rows, or more if the result is narrow.
        together = self.spec.sms * self.resident
        height = np.minimum(np.maximum(self.band, together / self.tiles_n), self.tiles_m)
        bands, waves_per_band = self.tiles_m / height, np.ceil(height * self.tiles_n / together)
        parts = product.batches * self.splits
        reads_of_a = np.where(a / parts / bands > room, waves_per_band, 1)
        reads_of_b = np.where(b / parts > room, bands, 1)
        return a * reads_of_a + b * reads_of_b + rest

    def second_launch_seconds(self) -> np.ndarray:
        """Workspace is priced as DRAM traffic, since it pushes out of L2 whatever it replaces."""
        product, rate = self.product, self.spec.bytes_per_second
        row = product.batches * product.columns * self.sum_size
        if product.finisher is not None:  # two or three totals per tile, written and read
            return 5 * self.tiles_m * row / rate
        return (self.splits > 1) * (_LAUNCH + 2 * self.splits * product.m * row / rate)
