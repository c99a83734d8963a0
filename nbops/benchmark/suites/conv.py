"""Benchmark conv2d's forward, data gradient and weight gradient beside PyTorch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbops import kernels
from nbops.benchmark.cases import Case, Contender, Settings, check_and_time, to_host, to_torch
from nbops.benchmark.results import OURS, Row
from nbops.benchmark.suites import layer_inputs, reference
from nbops.benchmark.suites.layer_inputs import channels_last, conv_options, nhwc
from nbops.benchmark.suites.reference import project
from nbops.kernels.geometry import ConvGeometry
from nbops.runtime.devices import Array

_PASSES = ("forward", "dgrad", "wgrad")
# The stem, then each kind of filter where it is bound by memory and where by arithmetic.
_LAYERS = (
    *("conv1", "layer1.0.conv2", "layer1.0.conv3", "layer1.1.conv1", "layer2.0.conv2"),
    *("layer2.0.downsample.0", "layer3.1.conv2", "layer4.0.conv3", "layer4.1.conv2"),
)
_QUICK = ("layer1.0.conv2",)

Inputs = tuple[Array, Array, Array]  # x, weight, dy


def cases(settings: Settings) -> Iterator[Case]:
    """ResNet-50's convolutions and their gradients, one by one"""
    for layer in layer_inputs.sized_layers(settings):
        if layer.name in (_QUICK if settings.quick else _LAYERS):
            for which in _PASSES:
                run = functools.partial(_run, settings, layer.geometry, which)
                yield Case(f"{layer.shape_label} {which}", run)


def _run(settings: Settings, geometry: ConvGeometry, which: str) -> Row:
    rng = np.random.default_rng(0)
    x, dy = (settings.random(rng, shape) for shape in (geometry.input_shape, geometry.output_shape))
    inputs = x, layer_inputs.random_weight(settings, rng, geometry), dy
    contenders: dict[str, Contender] = {OURS: functools.partial(_ours, settings, geometry, which)}
    if settings.torch():
        contenders["PyTorch"] = functools.partial(_pytorch, geometry, which)
    check = _checker(geometry, which, rng, inputs)
    nbytes = sum(array.nbytes for array in inputs)
    row = check_and_time(settings, contenders, inputs, check, flops=geometry.flops, nbytes=nbytes)
    layer_inputs.note_algorithm(row, settings, geometry)
    return row


def _ours(
    settings: Settings, geometry: ConvGeometry, which: str, inputs: Inputs
) -> Callable[[], Array]:
    x, weight, dy = inputs
    options: dict[str, Any] = conv_options(geometry) | {"device": settings.device_name}
    if which == "forward":
        return lambda: kernels.conv2d(x, weight, **options)
    if which == "dgrad":
        return lambda: kernels.conv2d_dgrad(dy, weight, x.shape, **options)
    return lambda: kernels.conv2d_wgrad(x, dy, weight.shape, **options)


def _pytorch(geometry: ConvGeometry, which: str, inputs: Inputs) -> Callable[[], Any]:
    import torch

    x, weight, dy = channels_last(inputs[0]), to_torch(inputs[1]), channels_last(inputs[2])
    backward = functools.partial(layer_inputs.torch_conv_backward, geometry, dy, x, weight)
    if which == "forward":
        return lambda: nhwc(torch.nn.functional.conv2d(x, weight, **conv_options(geometry)))
    if which == "dgrad":
        return lambda: nhwc(backward((True, False))[0])
    return lambda: backward((False, True))[1]


def _checker(
    geometry: ConvGeometry, which: str, rng: np.random.Generator, inputs: Inputs
) -> Callable[[Any], float]:
    x, weight, dy = map(to_host, inputs)
    probes = reference.probes(rng, geometry.k if which == "forward" else geometry.c)

    def combine(array: np.ndarray, axis: int) -> np.ndarray:
        return np.moveaxis(project(np.moveaxis(array, axis, -1), probes), -1, axis)

    if which == "forward":
        expected = reference.conv(geometry, x, combine(weight, 0))
    elif which == "dgrad":
        expected = reference.dgrad(geometry, dy, combine(weight, 1))
    else:
        expected = reference.wgrad(geometry, combine(x, -1), dy)
    axis = 1 if which == "wgrad" else -1
    return lambda result: reference.relative_error(combine(to_host(result), axis), expected)
