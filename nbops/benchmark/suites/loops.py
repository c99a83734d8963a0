"""Benchmark GEMM's ``mma.sync`` and ``wgmma`` main loops."""

import functools
from collections.abc import Iterator

from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.suites import gemm
from nbops.kernels.cuda.config import TileConfig
from nbops.runtime.devices.gpu import GpuDevice

# The first of each is the quick run's.
_MMA = [TileConfig((128, 128, 32), (2, 2), 4), TileConfig((128, 256, 32), (2, 4), 4)]
_WGMMA = [
    TileConfig((128, 256, 64), (8, 1), 4, loop="wgmma"),
    TileConfig((128, 128, 64), (8, 1), 4, loop="wgmma"),
]
_ON_GPU = [gemm.square(4096), gemm.square(8192), gemm.GemmShape(4096, 4096, 4096, True)]
_ON_EMULATOR = [gemm.square(256)]


def cases(settings: Settings) -> Iterator[Case]:
    """GEMM with each main loop forced"""
    device = settings.device
    if not isinstance(device, GpuDevice) or settings.dtype.itemsize != 2:
        return
    capability, most = device.spec.capability, 1 if settings.quick else None
    configs = _MMA[:most] * (capability >= 80) + _WGMMA[:most] * (capability == 90)
    for config in configs:
        for shape in (_ON_EMULATOR if settings.is_emulated else _ON_GPU)[:most]:
            name = f"{shape} {config.loop} {'x'.join(map(str, config.tile))}"
            yield Case(name, functools.partial(gemm.run, settings, shape, config))
