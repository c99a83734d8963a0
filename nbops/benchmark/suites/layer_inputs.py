"""ResNet-50's layers at the size of a run, random inputs for them, and PyTorch's view of those."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from nbops.benchmark.cases import Settings, to_torch
from nbops.benchmark.resnet50_layers import Layer, distinct_layers
from nbops.benchmark.results import Row
from nbops.benchmark.suites import reference
from nbops.dtypes import accumulator
from nbops.kernels.cpu import config
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.problems import ConvProblem
from nbops.kernels.records import SavedBatchNorm
from nbops.runtime.devices import Array

# The ReLU's input keeps this far from zero. Nearer, rounding would flip its mask, and one flip
# outweighs all other error.
_KINK_MARGIN = 0.05


class UnitInputs(NamedTuple):
    """What the forward pass of batch norm, ReLU and conv left, and the incoming gradients."""

    dy: Array
    weight: Array
    norms: tuple[SavedBatchNorm, ...]
    residual: Array | None
    grad_add: Array | None
    activation: Array


def sized_layers(settings: Settings) -> Counter[Layer]:
    """The distinct layers at this run's batch size. On the emulator they shrink, and some merge."""
    if not settings.is_emulated:
        full, quick = (128, 32) if settings.on_gpu else (16, 4)
        return distinct_layers(settings.batch or (quick if settings.quick else full))
    reduced: Counter[Layer] = Counter()
    for layer, count in distinct_layers(2).items():
        c, k = layer.geometry.c, layer.geometry.k
        small = layer.resized(h=14, w=14, c=min(c, 128 if c > k else 64), k=128 if k > c else 64)
        reduced[small] += count
    return reduced


def conv_options(geometry: ConvGeometry) -> dict[str, Any]:
    """Stride, padding and dilation, as nbops and PyTorch both take them."""
    padding = [before for before, _ in geometry.padding]  # ResNet pads both sides alike
    return {"stride": geometry.stride, "padding": padding, "dilation": geometry.dilation}


def random_weight(settings: Settings, rng: np.random.Generator, geometry: ConvGeometry) -> Array:
    """A random ``[K, C, R, S]`` weight, stored channels-last."""
    k, c, r, s = geometry.weight_shape
    return settings.random(rng, (k, r, s, c), (k * r * s) ** -0.5).transpose(0, 3, 1, 2)


def random_unit(settings: Settings, layer: Layer) -> UnitInputs:
    rng, geometry, xp = np.random.default_rng(0), layer.geometry, settings.device.xp

    def like_input() -> Array:
        return settings.random(rng, geometry.input_shape)

    def norm() -> SavedBatchNorm:
        mean, beta = rng.normal(0, 0.2, (2, geometry.c))
        inv_std, gamma = rng.uniform(0.75, 1.25, (2, geometry.c))
        gamma *= rng.choice([-1, 1, 1], geometry.c)  # as in trained networks
        vectors = (v.astype(accumulator(settings.dtype)) for v in (mean, inv_std, gamma, beta))
        return SavedBatchNorm(like_input(), *map(settings.device.asarray, vectors))

    norms = (norm(), norm()) if layer.mode == "dual" else (norm(),)
    residual = like_input() if layer.mode == "shortcut" else None
    near_kink = abs(reference.before_relu(norms, residual)) < _KINK_MARGIN
    norms[0].input[...] = (norms[0].input + near_kink.astype(np.float32) / 2).astype(settings.dtype)
    return UnitInputs(
        settings.random(rng, geometry.output_shape),
        random_weight(settings, rng, geometry),
        norms,
        residual,
        like_input() if layer.grad_add else None,
        xp.maximum(reference.before_relu(norms, residual), 0).astype(settings.dtype),
    )


def channels_last(array: Array) -> Any:
    """An NHWC array as PyTorch's channels-last NCHW tensor."""
    return to_torch(array).permute(0, 3, 1, 2)


def nhwc(tensor: Any) -> Any:
    return tensor.permute(0, 2, 3, 1)


def torch_conv_backward(
    geometry: ConvGeometry, dy: Any, x: Any, weight: Any, wanted: tuple[bool, bool]
) -> tuple[Any, Any]:
    """Call ATen's ``convolution_backward``, as autograd does, for dx and dw."""
    import torch

    options = conv_options(geometry).values()
    return torch.ops.aten.convolution_backward(
        dy, x, weight, None, *options, False, [0, 0], 1, [*wanted, False]
    )[:2]


def note_algorithm(row: Row, settings: Settings, geometry: ConvGeometry) -> None:
    if settings.device_name == "cpu":
        row.facts["algorithm"] = config.default(ConvProblem(geometry, settings.dtype)).algorithm
