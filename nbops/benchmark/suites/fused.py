"""Benchmark ``fused_dconv_drelu_dbn`` beside the unfused backward and PyTorch.

"unfused" is our own two conv gradients, with the ReLU and batch-norm backward in NumPy or CuPy.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbops import kernels
from nbops.benchmark.cases import Case, Contender, Settings, check_and_time, to_host, to_torch
from nbops.benchmark.resnet50_layers import Layer
from nbops.benchmark.results import OURS, Row
from nbops.benchmark.suites import layer_inputs, reference
from nbops.benchmark.suites.layer_inputs import UnitInputs, channels_last, conv_options, nhwc
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.records import FusedGradients, SavedBatchNorm
from nbops.runtime.arrays import as_array
from nbops.runtime.devices import Array

Backward = Callable[[], FusedGradients]

_CHECKED_CHANNELS = 16
_EPS = 1e-5
# Each mode and each filter size costs compiles, which are most of a quick run.
_QUICK = ("layer1.0.conv3", "layer1.1.conv1", "layer1.2.conv1", "layer2.0.conv2")
_QUICK_ON_EMULATOR = ("layer1.0.conv2",)


def cases(settings: Settings) -> Iterator[Case]:
    """Fused backward of batch norm, ReLU and conv on ResNet-50's layers"""
    quick = _QUICK_ON_EMULATOR if settings.is_emulated else _QUICK
    for layer, count in layer_inputs.sized_layers(settings).items():
        if layer.mode and (layer.name in quick or not settings.quick):
            name = f"{layer.shape_label} {layer.mode_label}"
            yield Case(name, functools.partial(_run, settings, layer, count))


def _run(settings: Settings, layer: Layer, count: int) -> Row:
    geometry, inputs = layer.geometry, layer_inputs.random_unit(settings, layer)
    contenders: dict[str, Contender] = {
        OURS: functools.partial(fused_call, settings.device_name, geometry),
        "unfused": lambda inputs: functools.partial(_unfused, settings, geometry, inputs),
    }
    if settings.torch():
        contenders["PyTorch"] = functools.partial(_pytorch, geometry)
    check = _checker(settings, geometry, inputs)
    flops, nbytes = 2 * geometry.flops, _least_elements(layer) * settings.dtype.itemsize
    row = check_and_time(settings, contenders, inputs, check, flops=flops, nbytes=nbytes)
    if not settings.is_emulated:
        row.facts["layers"] = count
    layer_inputs.note_algorithm(row, settings, geometry)
    return row


def _least_elements(layer: Layer) -> int:
    """Each branch into the ReLU is read, and gets a gradient."""
    geometry = layer.geometry
    like_input = (2 if layer.mode == "plain" else 4) + layer.grad_add
    weights = 2 * math.prod(geometry.weight_shape)
    return like_input * math.prod(geometry.input_shape) + math.prod(geometry.output_shape) + weights


def fused_call(device: str, geometry: ConvGeometry, inputs: UnitInputs) -> Backward:
    bn, *second = inputs.norms
    is_plain = not second and inputs.residual is None
    return functools.partial(
        kernels.fused_dconv_drelu_dbn,
        inputs.dy,
        inputs.weight,
        bn,
        residual=inputs.residual,
        bn2=second[0] if second else None,
        grad_add=inputs.grad_add,
        conv_input=None if is_plain else inputs.activation,
        device=device,
        **conv_options(geometry),
    )


def _unfused(settings: Settings, geometry: ConvGeometry, inputs: UnitInputs) -> FusedGradients:
    options: dict[str, Any] = conv_options(geometry) | {"device": settings.device_name}
    masked = kernels.conv2d_dgrad(inputs.dy, inputs.weight, geometry.input_shape, **options)
    if inputs.grad_add is not None:
        masked += inputs.grad_add
    masked *= inputs.activation > 0
    dw = kernels.conv2d_wgrad(inputs.activation, inputs.dy, geometry.weight_shape, **options)
    by_norm = [_batch_norm_backward(masked, bn) for bn in inputs.norms]
    return reference.gather(dw, None if inputs.residual is None else masked, by_norm)


def _batch_norm_backward(gradient: Array, bn: SavedBatchNorm) -> tuple[Array, Array, Array]:
    """In as few passes and temporaries as an array library allows."""
    rows = gradient.reshape(-1, gradient.shape[-1])
    dx = bn.input.reshape(rows.shape) - bn.mean
    dbeta = rows.sum(0, dtype=dx.dtype)
    # CuPy's einsum would call cuBLAS, which need not be installed.
    products = np.einsum("ij,ij->j", rows, dx) if type(dx) is np.ndarray else (rows * dx).sum(0)
    dgamma = products * bn.inv_std
    dx *= dgamma * bn.inv_std / -len(rows)
    dx += rows
    dx -= dbeta / len(rows)
    dx *= bn.gamma * bn.inv_std
    return dx.astype(gradient.dtype, copy=False).reshape(gradient.shape), dgamma, dbeta


def _pytorch(geometry: ConvGeometry, inputs: UnitInputs) -> Backward:
    """The ops that autograd runs for a channels-last model, without its own overhead."""
    import torch

    dy, activation = channels_last(inputs.dy), channels_last(inputs.activation)
    weight = to_torch(inputs.weight)
    grad_add = None if inputs.grad_add is None else channels_last(inputs.grad_add)
    norms = [_pytorch_batch_norm(bn) for bn in inputs.norms]

    def backward() -> FusedGradients:
        da, dw = layer_inputs.torch_conv_backward(geometry, dy, activation, weight, (True, True))
        if grad_add is not None:
            da += grad_add
        masked = torch.ops.aten.threshold_backward(da, activation, 0)
        grad_residual = None if inputs.residual is None else nhwc(masked)
        return reference.gather(dw, grad_residual, [norm(masked) for norm in norms])

    return backward


def _pytorch_batch_norm(bn: SavedBatchNorm) -> Callable[[Any], tuple[Any, Any, Any]]:
    """A forward pass settles on cuDNN or PyTorch's own kernel, as it would in a model."""
    import torch

    x = channels_last(bn.input)
    mean, inv_std, gamma, beta = map(to_torch, bn[1:])
    running = torch.zeros_like(mean), torch.ones_like(mean)
    *_, reserve, kernel = torch.ops.aten._batch_norm_impl_index(
        x, gamma, beta, *running, True, 0.1, _EPS, torch.backends.cudnn.enabled
    )

    def backward(gradient: Any) -> tuple[Any, Any, Any]:
        dx, dgamma, dbeta = torch.ops.aten._batch_norm_impl_index_backward(
            kernel, x, gradient, gamma, *running, mean, inv_std, True, _EPS, [True] * 3, reserve
        )
        return nhwc(dx), dgamma, dbeta

    return backward


def _checker(
    settings: Settings, geometry: ConvGeometry, inputs: UnitInputs
) -> Callable[[FusedGradients], float]:
    """The worst error of any gradient, over every pixel of channels from first to last."""
    xp, count = settings.device.xp, min(geometry.c, _CHECKED_CHANNELS)
    channels = xp.asarray(np.linspace(0, geometry.c - 1, count).astype(np.int64))

    def sample(array: Any, axis: int = -1) -> Any:
        return None if array is None else to_host(array.take(channels, axis))

    expected = reference.fused_backward(
        geometry,
        to_host(inputs.dy),
        sample(inputs.weight, 1),
        [SavedBatchNorm(*map(sample, bn)) for bn in inputs.norms],
        sample(inputs.residual),
        sample(inputs.grad_add),
    )

    def error_of(gradients: FusedGradients) -> float:
        errors = []
        for name, wanted in expected._asdict().items():
            if wanted is not None:
                actual = as_array(getattr(gradients, name), name)
                if not xp.isfinite(actual).all():
                    return math.nan
                sampled = sample(actual, 1 if name == "weight" else -1)
                errors.append(reference.relative_error(sampled, wanted))
        return max(errors)

    return error_of
