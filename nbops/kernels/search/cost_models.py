"""The cost model of each main loop. It ranks configs; it is not a measurement.

All of a loop's candidates are scored at once, so most quantities are arrays with an entry for each.
"""

from collections.abc import Sequence

import numpy as np

from nbops.dtypes import FLOAT64, accumulator
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.device.layouts import Matrix
from nbops.kernels.cuda.device.loaders import WARPGROUP, TmaLoader
from nbops.kernels.cuda.device.multipliers import WideningCores
from nbops.kernels.cuda.device.shared_tile import WIDEST_SWIZZLE
from nbops.kernels.cuda.device.warp_specialised import CONSUMERS, WarpSpecialisedKernel
from nbops.kernels.cuda.host import space
from nbops.kernels.cuda.host.product import Product
from nbops.kernels.cuda.host.tiled import cores_for
from nbops.kernels.isa import CHUNK
from nbops.runtime.devices.gpu_specs import REGISTERS_PER_SM, GpuSpec

_SCHEDULERS = 4  # per multiprocessor, each with one tensor core and one instruction a clock
_SHARED_BYTES_PER_CLOCK = 128  # per multiprocessor: 32 banks of 4 bytes
_L2_BYTES_PER_CLOCK = 64  # the most that one multiprocessor can draw
_L2_USABLE = 0.5  # a partitioned L2 keeps a copy of shared data in each half
_LATENCY = 0.6e-6  # a DRAM access: some 900 clocks
_LOADED_LATENCY = 1e-6  # the same behind the queues of a kernel that is streaming
_BARRIER_CLOCKS = 40  # a barrier, and the refill of the pipelines behind it
_LAUNCH = 3e-6  # the gap that a dependent launch adds
_MMA_SHARE_ON_HOPPER = 0.63  # of the wgmma rate

# Instructions per thread, roughly as in the machine code.
_PER_MATRIX_CHUNK = 3
_PER_PATCH_CHUNK = 8
_PER_TRANSFORMED_ELEMENT = 4.5
_PER_STORED_ELEMENT = 3
_PER_REDUCED_ELEMENT = 12

# Stall clocks of a warp that has one job, as bench/training_step.py counts them.
_TMA_CLOCKS = 120  # a step
_MATRIX_CHUNK_CLOCKS = 10
_PATCH_CHUNK_CLOCKS = 34
_REWRITE_CLOCKS = 20  # a chunk
_REWRITE_CLOCKS_PER_INPUT = 45

# Registers per thread are fitted to what ptxas uses; bench/machine_code.py checks for spills.
_MOST_REGISTERS = 255


def _soft_max(sharpness: int, *limits: np.ndarray) -> np.ndarray:
    return np.sum(np.power(limits, sharpness), axis=0) ** (1 / sharpness)


class Model:
    """What all main loops share: tiles, waves, epilogues and the memory beyond the chip."""

    fits: np.ndarray  # whether a multiprocessor can hold a block, with no spills
    resident: np.ndarray  # blocks on one at a time

    def __init__(self, product: Product, configs: Sequence[TileConfig], spec: GpuSpec) -> None:
        self.product, self.spec, self.clock = product, spec, spec.clock
        table = [(*c.tile, *c.warps, c.stages, c.split_k, c.band, c.cluster) for c in configs]
        columns = np.array(table, float).T
        self.tile_m, self.tile_n, self.tile_k, self.warps_m, self.warps_n = columns[:5]
        self.stages, split_k, self.band, self.cluster = columns[5:]
        self.itemsize, self.sum_size = product.dtype.itemsize, accumulator(product.dtype).itemsize
        self.warps, self.area = self.warps_m * self.warps_n, self.tile_m * self.tile_n
        self.sums = self.area * self.sum_size / 4 / (32 * self.warps)  # a thread's, in registers

        self.steps = np.ceil(product.k / split_k / self.tile_k)
        self.splits = np.ceil(product.k / (self.steps * self.tile_k))
        self.tiles_m = np.ceil(product.m / (self.tile_m * self.cluster)) * self.cluster
        self.tiles_n = np.ceil(product.n / self.tile_n)
        self.units = product.batches * self.tiles_m * self.tiles_n * self.splits

        # Per step: the elements of each operand's tile, times the arrays that it is made from.
        self.sides = [
            (side, extent * self.tile_k * len(side.data))
            for side, extent in ((product.a, self.tile_m), (product.b, self.tile_n))
        ]
        self.stage_bytes = sum(elements for _, elements in self.sides) * self.itemsize
        self.fetched = getattr(product.epilogue, "inputs", ())

    def seconds(self) -> np.ndarray:
        # Neither limit hides the other completely.
        by_dram = self.dram_bytes() / self.spec.bytes_per_second
        total = _soft_max(3, self.on_chip_seconds(), by_dram) + self.second_launch_seconds()
        return np.where(self.fits, total, np.inf)

    def on_chip_seconds(self) -> np.ndarray:
        raise NotImplementedError

    def multiply_seconds(self, flops: float | np.ndarray) -> np.ndarray:
        return 2 * self.area * self.tile_k * self.spec.sms / flops

    def shared_seconds(self, read_back: np.ndarray) -> np.ndarray:
        rewritten = sum(n + n / len(side.data) for side, n in self.sides if side.transform)
        moved = self.stage_bytes + read_back + rewritten * self.itemsize
        return moved / (_SHARED_BYTES_PER_CLOCK * self.clock)

    def l2_seconds(self) -> np.ndarray:
        """The blocks of a cluster fetch their tile of B once."""
        (_, a), (_, b) = self.sides
        share = self.spec.l2_bytes_per_second / np.minimum(self.units, self.spec.sms)
        rate = np.minimum(share, _L2_BYTES_PER_CLOCK * self.clock)
        return (a + b / self.cluster) * self.itemsize / rate

    def epilogue_seconds(self, latency: float) -> np.ndarray:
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
        return clocks / self.clock + slabs * latency * bool(self.fetched)

    def dram_bytes(self) -> np.ndarray:
        """Each array once, and again whenever the tile order has let it fall out of L2."""
        product, room = self.product, _L2_USABLE * self.spec.l2_bytes
        a, b = (sum(view.nbytes for view in side.data) for side, _ in self.sides)
        rest = sum(view.nbytes for view in (product.epilogue.out, *self.fetched))
        # The blocks that run together cover a band's rows, or more if the result is narrow.
        together, band = self.spec.sms * self.resident, self.band * self.cluster
        height = np.minimum(np.maximum(band, together / self.tiles_n), self.tiles_m)
        bands, waves_per_band = self.tiles_m / height, np.ceil(height * self.tiles_n / together)
        parts = product.batches * self.splits
        reads_of_a = np.where(a / parts / bands > room, waves_per_band, 1)
        reads_of_b = np.where(b / parts > room, bands, 1)
        return a * reads_of_a + b * reads_of_b + rest

    def second_launch_seconds(self) -> np.ndarray:
        """Workspace is priced as DRAM traffic, since it pushes out of L2 whatever it replaces."""
        product, rate = self.product, self.spec.bytes_per_second
        row = product.batches * product.columns * self.sum_size
        if product.finisher is not None:  # two or three totals per block, written and read
            return 5 * self.rows_of_totals() * row / rate
        return (self.splits > 1) * (_LAUNCH + 2 * self.splits * product.m * row / rate)

    def rows_of_totals(self) -> np.ndarray:
        return self.tiles_m


class MultistageModel(Model):
    """A block is busy or it waits, and waits overlap only with the other resident blocks."""

    def __init__(self, product: Product, configs: Sequence[TileConfig], spec: GpuSpec) -> None:
        super().__init__(product, configs, spec)
        self.is_scalar = configs[0].loop == "fma"
        self.per_sm = np.ceil(self.units / spec.sms)  # the busiest one's share: whole waves
        capacity = self._blocks_per_sm()
        self.fits, self.resident = capacity >= 1, np.clip(capacity, 1, self.per_sm)

    def _blocks_per_sm(self) -> np.ndarray:
        spec, threads = self.spec, 32 * self.warps
        # An epilogue holds inputs on their way, and each batch norm's vectors and totals.
        of_epilogue = 128 + 12 * len(self.fetched) if self.product.finisher else 40
        registers = self.sums + np.maximum(self._loop_registers(), of_epilogue)
        by_shared = spec.shared_per_block // (self.stages * self.stage_bytes)
        by_registers = (registers <= _MOST_REGISTERS) * REGISTERS_PER_SM // (threads * registers)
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

    def on_chip_seconds(self) -> np.ndarray:
        issue = _SCHEDULERS * self.clock
        copying, transforming = self._loader_instructions()
        elements = (self.tile_m * self.warps_n + self.tile_n * self.warps_m) * self.tile_k
        read_back = elements * self.itemsize
        # Without cp.async, a copy waits for its own load.
        steps_ahead = self.stages - 1 if self.spec.capability >= 80 else 1
        step = _soft_max(
            6,
            self.multiply_seconds(self._flops()),
            self.shared_seconds(read_back),
            self.l2_seconds(),
            (copying + transforming + self._multiply_instructions(read_back)) / issue,
            _LOADED_LATENCY / (steps_ahead * self.resident),
        )
        # Before each barrier, the loop transforms a stage and multiplies nothing.
        step += (_BARRIER_CLOCKS / self.clock + transforming / issue) / self.resident
        waits = (self.epilogue_seconds(_LATENCY) + _LATENCY) / self.resident
        return self.per_sm * (self.steps * step + waits)

    def _flops(self) -> np.ndarray:
        spec = self.spec
        share = _MMA_SHARE_ON_HOPPER if spec.capability == 90 else 1.0
        if cores_for(self.product, "mma", spec) is WideningCores:
            share /= 2
        plain = spec.float64_flops if self.product.dtype == FLOAT64 else spec.float32_flops
        rate = plain if self.is_scalar else share * spec.tensor_flops * 2 / self.itemsize
        return rate * np.minimum(self.warps * self.resident / _SCHEDULERS, 1)

    def _multiply_instructions(self, read_back: np.ndarray) -> np.ndarray:
        """For whole warps. An ldmatrix reads 512 bytes, and an mma covers 16x8 by 32 bytes."""
        terms = self.area * self.tile_k
        if self.is_scalar:
            return terms / 32 + read_back / 64
        return terms * self.itemsize / (16 * 8 * 32) + read_back / 512

    def _loader_instructions(self) -> tuple[np.ndarray, np.ndarray]:
        """For whole warps: to copy one stage, and to transform it."""
        copying, transforming = np.zeros_like(self.area), np.zeros_like(self.area)
        for side, elements in self.sides:
            per_chunk = _PER_MATRIX_CHUNK if isinstance(side.layout, Matrix) else _PER_PATCH_CHUNK
            copying += elements * self.itemsize / CHUNK * per_chunk / 32
            if side.transform:
                transforming += elements * _PER_TRANSFORMED_ELEMENT / 32
        return copying, transforming


class WarpSpecialisedModel(Model):
    """One persistent block to a multiprocessor, whose warpgroups all work at once."""

    def __init__(self, product: Product, configs: Sequence[TileConfig], spec: GpuSpec) -> None:
        super().__init__(product, configs, spec)
        # Its loaders, and so the registers that are left, are the same for any tile.
        probe = TileConfig((128, 64, configs[0].tile[2]), (8, 1), loop="wgmma")
        kernel = space.trial_kernel(product, probe, spec)
        assert isinstance(kernel, WarpSpecialisedKernel)
        self.by_tma = [isinstance(loader, TmaLoader) for loader in (kernel.a, kernel.b)]
        self.teams = CONSUMERS * WARPGROUP / (32 * self.warps)
        multiple = self.cluster * (self.tiles_n if product.finisher else 1)
        self.blocks = np.minimum(np.maximum(spec.sms // multiple, 1) * multiple, self.units)
        self.resident = np.ones_like(self.area)
        self.fits = self.sums + self._epilogue_registers() <= kernel.consumer_registers
        self.fits &= self.stages * self.stage_bytes + self._writer_bytes() < spec.shared_per_block
        self.fits &= (self.teams == 1) | ("ping-pong" not in spec.failed)

    def seconds(self) -> np.ndarray:
        """A batch norm's epilogue is long, and its stalls are not modelled, so hiding it wins."""
        seconds = super().seconds()
        hidden = np.min(seconds[self.teams > 1], initial=np.inf)
        if self.product.finisher is None or np.isinf(hidden):
            return seconds
        return np.where(self.teams > 1, seconds, np.maximum(seconds, 1.01 * hidden))

    def _writer_bytes(self) -> np.ndarray:
        """A slab for each warp, and its totals for each of its columns."""
        epilogue, width = self.product.epilogue, self.tile_n / self.warps_n
        columns = np.gcd(width.astype(int), epilogue.row_bytes // epilogue.dtype.itemsize)
        parts = epilogue.monoid.parts if epilogue.monoid else 0
        return CONSUMERS * WARPGROUP // 32 * (16 * columns + parts * width) * self.sum_size

    def _epilogue_registers(self) -> np.ndarray | int:
        product = self.product
        if not self.fetched:
            return 64 if product.finisher else 48
        norms = product.epilogue.monoid.parts - 1 if product.epilogue.monoid else 0
        has_many_rows = (self.tile_m / self.warps_m > 32) | (type(product.result) is not Matrix)
        return 40 + 24 * norms + 16 * len(self.fetched) + 32 * has_many_rows

    def on_chip_seconds(self) -> np.ndarray:
        # A warpgroup reads B again for each strip of 64 rows.
        elements = (self.warps_n + self.tile_n / 64) * self.tile_m * self.tile_k
        step = _soft_max(
            12,
            self.multiply_seconds(self.spec.tensor_flops * 2 / self.itemsize),
            self.shared_seconds(elements * self.itemsize),
            self.l2_seconds(),
            np.maximum(*self._producer_clocks()) / self.clock,
            _LOADED_LATENCY / (self.stages - 1),
        )
        loop, epilogue = self.steps * step, self.epilogue_seconds(_LATENCY / 4)  # from L2
        tiles = np.ceil(self.units / self.blocks)
        # In ping-pong, only the last epilogue has no other tile's loop to hide behind.
        in_turns = np.maximum(tiles * loop + epilogue, np.ceil(tiles / 2) * (loop + epilogue))
        busy = np.where(self.teams > 1, in_turns, tiles * (loop + epilogue))
        return np.ceil(self.blocks / self.spec.sms) * (busy + _LATENCY * self.cluster)

    def _producer_clocks(self) -> tuple[np.ndarray, np.ndarray]:
        """For one step: the loader's, and the transformer's."""
        loader, transformer = np.full_like(self.area, _TMA_CLOCKS), np.zeros_like(self.area)
        for (side, elements), by_tma in zip(self.sides, self.by_tma, strict=True):
            chunks = elements * self.itemsize / CHUNK / WARPGROUP
            if not by_tma:
                is_matrix = isinstance(side.layout, Matrix)
                loader += chunks * (_MATRIX_CHUNK_CLOCKS if is_matrix else _PATCH_CHUNK_CLOCKS)
            if side.transform:
                per_chunk = _REWRITE_CLOCKS / len(side.data) + _REWRITE_CLOCKS_PER_INPUT
                transformer += chunks * per_chunk
        return loader, transformer

    def rows_of_totals(self) -> np.ndarray:
        return self.blocks / self.tiles_n / self.product.batches
