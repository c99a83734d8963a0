"""A model of a config's run time. It ranks configs; it is not a measurement."""

from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.divisor import ceil_div, round_up
from nbops.kernels.cuda.product import Product
from nbops.kernels.cuda.space import candidates, rejection, sum_registers
from nbops.runtime.dtypes import FLOAT64, accumulator
from nbops.runtime.gpu_specs import GpuSpec

_SHARED_BYTES_PER_SECOND = 128 * 1.5e9  # per multiprocessor: 32 banks of 4 bytes a clock
_L2_OVER_DRAM = 2.0  # microbenchmarks of A100 and H100 find about twice the DRAM rate
_LOAD_LATENCY = 0.6e-6  # a DRAM access: some 900 clocks
_LAUNCH = 3e-6  # the gap that a dependent launch adds
_MMA_SHARE_ON_HOPPER = 0.63  # of the wgmma rate


def registers(product: Product, config: TileConfig) -> int:
    """An estimate, from the sums, two sets of fragments, addresses and the fused parts."""
    if config.loop == "wgmma":
        # With 128 registers of sums, neither a fused epilogue nor a transform has room left.
        is_fused = product.finisher or product.a.transform or product.b.transform
        return 256 if is_fused and sum_registers(product, config) > 64 else 168
    fragments = (config.tile[0] // config.warps[0] + config.tile[1] // config.warps[1]) // 2
    fused = 40 * (product.finisher is not None)
    fused += sum(24 * len(side.data) for side in (product.a, product.b) if side.transform)
    return sum_registers(product, config) + fragments + 40 + fused


def flops_per_second(product: Product, config: TileConfig, spec: GpuSpec) -> float:
    if config.loop == "fma":
        return spec.float64_flops if product.dtype == FLOAT64 else spec.float32_flops
    share = _MMA_SHARE_ON_HOPPER if spec.capability == 90 and config.loop == "mma" else 1
    return share * spec.tensor_flops * 2 / product.dtype.itemsize


def modelled_seconds(product: Product, config: TileConfig, spec: GpuSpec) -> float:
    (tile_m, tile_n, tile_k), (warps_m, warps_n) = config.tile, config.warps
    itemsize, sum_size = product.dtype.itemsize, accumulator(product.dtype).itemsize
    steps = ceil_div(ceil_div(product.k, config.split_k), tile_k)
    units = product.batches * ceil_div(product.m, tile_m) * ceil_div(product.n, tile_n)
    units *= config.split_k
    stage = (tile_m * len(product.a.data) + tile_n * len(product.b.data)) * tile_k * itemsize
    need = registers(product, config)
    specialised = config.loop == "wgmma"
    threads = 32 * warps_m * warps_n + 128 * specialised
    resident = spec.blocks_per_sm(threads, need, config.stages * stage)
    if resident == 0 or need > 255:
        return float("inf")
    per_sm = ceil_div(units, spec.sms)
    resident = min(resident, per_sm)

    read_back = (tile_m * warps_n + tile_n * warps_m) * tile_k * itemsize
    if specialised:  # a warpgroup reads B once for its four warps
        read_back = (tile_m * warps_n + tile_n * tile_m // 64) * tile_k * itemsize
    step = max(
        2 * tile_m * tile_n * tile_k * spec.sms / flops_per_second(product, config, spec),
        (stage + read_back) / _SHARED_BYTES_PER_SECOND,
        stage * spec.sms / (_L2_OVER_DRAM * spec.bytes_per_second),
        _LOAD_LATENCY / ((config.stages - 1) * resident),
    )
    # A block's first load and its epilogue overlap only with other blocks.
    ends = 2 * _LOAD_LATENCY + 2 * tile_m * tile_n * sum_size / _SHARED_BYTES_PER_SECOND
    on_chip = per_sm * (steps * step + ends / resident)
    if specialised:  # only the first tile waits for its loads
        on_chip -= (per_sm - 1) * 2 * _LOAD_LATENCY

    result = product.batches * product.m * round_up(product.n, 8)
    traffic = sum(view.nbytes for view in (*product.a.data, *product.b.data, product.epilogue.out))
    extra = 0.0
    if config.split_k > 1:
        extra = _LAUNCH + 2 * config.split_k * result * sum_size / spec.bytes_per_second
    elif product.finisher is not None:
        extra = 4 * result / tile_m * sum_size / spec.bytes_per_second
    # Neither limit hides the other completely.
    return (on_chip**3 + (traffic / spec.bytes_per_second) ** 3) ** (1 / 3) + extra


def best_by_model(product: Product, spec: GpuSpec) -> TileConfig:
    ranked = sorted(candidates(product, spec), key=lambda c: modelled_seconds(product, c, spec))
    return next(config for config in ranked if rejection(product, config, spec) is None)
