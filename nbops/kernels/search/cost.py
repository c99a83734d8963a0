"""Ranking a product's GPU configs by the cost model."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from nbops.errors import DeviceError
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.host import space
from nbops.kernels.cuda.host.product import Product
from nbops.kernels.search.cost_models import MultistageModel, WarpSpecialisedModel
from nbops.runtime.devices.gpu_specs import GpuSpec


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
    models = [
        (WarpSpecialisedModel if loop == "wgmma" else MultistageModel)(product, list(alike), spec)
        for loop, alike in itertools.groupby(configs, lambda config: config.loop)
    ]
    return np.concatenate([model.seconds() for model in models])
