"""The fused ResNet ops that ``passes.fuse_resunit`` puts into programs. Each calls a kernel.

Most of their operands and results are optional, so the attributes ``operands`` and ``results`` name
them in order. Operands and the other attributes go to the kernel as keywords of those names.

The ops have no gradient rules: a fused program is differentiated through the program that it was
made from. They have no decompositions either, so they outlast ``decompose``.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from nbops import kernels
from nbops.autodiff.definition import define
from nbops.dtypes import UINT8, wide
from nbops.ir import Op, Spec
from nbops.ir.dims import Shape
from nbops.kernels import dispatch
from nbops.kernels.gpu_channelwise import Channelwise
from nbops.kernels.operations import table
from nbops.kernels.operations.schema import Operation
from nbops.kernels.records import Affine
from nbops.ops.common import narrow, spec
from nbops.ops.layers import batch_norm
from nbops.ops.layers.convolution import CONV2D
from nbops.ops.layers.pooling import MAX_POOL2D, PoolWindow
from nbops.runtime.devices import Array, Device
from nbops.runtime.devices.gpu_specs import CHUNK

Named = Mapping[str, Any]

#: Operands that stand for ``grad_output``: the fields of a ``PendingGradient``.
PENDING = ("grad_masked", "grad_norm_input", "grad_coefficients")
#: Operands that are the fields of a ``SavedBatchNorm``. A second one's end in "2".
SAVED = kernels.SavedBatchNorm._fields
_STATISTICS = ("mean", "var", "inv_std", "scale", "running_mean", "running_var")


def _define(name: str, infer: Callable[..., Named], run: Callable[..., Named]) -> Op:
    """``infer(given, **attrs)`` and ``run(device, given, **attrs)`` go from names to names."""

    def specs(*values: Any, operands: Any, results: Any, **attrs: Any) -> list[Spec]:
        found = infer(dict(zip(operands, values, strict=True)), **attrs)
        return [Spec.of(found[result]) for result in results]

    def forward(device: Device, *arrays: Array, operands: Any, results: Any, **attrs: Any) -> Any:
        found = run(device, dict(zip(operands, arrays, strict=True)), **attrs)
        return [found[result] for result in results]

    return define(name, specs, forward, multiple=True)


def _statistics_specs(given: Named, **attrs: Any) -> Named:
    return dict.fromkeys(_STATISTICS, spec(given["x"].shape[-1:], wide(given["x"].dtype)))


def _statistics(device: Device, given: Named, *, eps: float) -> Named:
    mean, var = batch_norm.statistics(device, given["x"])
    inv_std = 1 / device.xp.sqrt(var + eps)
    scale = narrow(given["gamma"], var.dtype) * inv_std
    return {"mean": mean, "var": var, "inv_std": inv_std, "scale": scale}


#: What ``CONV_BN`` gives beside its output, for an ``x`` that no convolution made.
STATISTICS = _define("batch_statistics", _statistics_specs, _statistics)


def mask_spec(activation: Any) -> Spec:
    """Of the bits that a GPU's kernels keep of a ReLU."""
    *pixels, channels = activation.shape
    lanes = CHUNK // activation.dtype.itemsize
    return spec((*pixels, (channels + lanes - 1) // lanes), UINT8)


def _kept_specs(x: Any) -> Named:
    return {"activation": x, "mask": mask_spec(x)}


def _launch(operation: Operation, device: Device, given: Named, **attrs: Any) -> Any:
    return dispatch.run(operation, {**given, **attrs, "device": device.name})


def _conv_bn_specs(
    given: Named,
    *,
    eps: float,
    momentum: float,
    keeps: Any = (),
    activation: str = "relu",
    **geometry: Any,
) -> Named:
    output = CONV2D.infer(given["x"], given["weight"], **geometry)
    return {"output": output, **_statistics_specs({"x": output}), **_kept_specs(given["x"])}


def _conv_bn(device: Device, given: Named, **attrs: Any) -> Named:
    # The kernel does not read beta, and any vector will do for running statistics that go unused.
    unused = dict.fromkeys(("beta", "running_mean", "running_var"), given["gamma"])
    found = _launch(table.CONV_BN, device, {**unused, **given}, **attrs)
    return found._asdict() | (found.result._asdict() if "keeps" in attrs else {})


#: On a GPU its loader can also add a second branch, and it ``keeps`` an activation and a mask.
CONV_BN = _define("fused_scale_bias_relu_conv_bn", _conv_bn_specs, _conv_bn)


def _add_relu(device: Device, given: Named, **attrs: Any) -> Named:
    found = _launch(table.SCALE_BIAS_ADD_RELU, device, given, **attrs)
    return (
        {"output": found.activation, "mask": found.mask} if "keeps" in attrs else {"output": found}
    )


ADD_RELU = _define(
    "fused_scale_bias_add_relu",
    lambda given, **_: {"output": given["x1"], "mask": mask_spec(given["x1"])},
    _add_relu,
)


def _pool_specs(given: Named, *, window: PoolWindow, keeps: Any) -> Named:
    output, winners = MAX_POOL2D.infer(given["x"], window=window)
    return {"output": output, "winners": winners, "picked": output}


def _pool(device: Device, given: Named, *, window: PoolWindow, keeps: Any) -> Named:
    x, norm = given["x"], {name: given[name] for name in Affine._fields}
    found = Channelwise(device).max_pool(x, window.pooled(x.shape), *window, **norm, keeps=keeps)
    return dict(zip(("output", "winners", *keeps), found, strict=True))


#: On a GPU: a batch norm, a ReLU and a max pool. ``picked`` is the winners as they were in ``x``.
POOL = _define("fused_scale_bias_relu_max_pool", _pool_specs, _pool)


def _unpool(device: Device, given: Named, *, window: PoolWindow) -> Named:
    arguments = given["masked"], given["winners"], given["input"].shape, *window
    norm = {name: given[name] for name in ("input", "coefficients")}
    return {"input": Channelwise(device).max_unpool(*arguments, **norm)}


#: The gradient of ``POOL``'s input, from a deferred backward that took ``picked`` for that input.
UNPOOL = _define("fused_max_unpool_dbn", lambda given, **_: given, _unpool)


def is_one_by_one(weight_shape: Shape, padding: Any) -> bool:
    """Whether each output pixel of a convolution is a product with one input pixel."""
    return tuple(weight_shape[2:]) == (1, 1) and padding == ((0, 0), (0, 0))


def _folded_specs(given: Named, *, relu: bool, **geometry: Any) -> Named:
    return {"output": CONV2D.infer(given["x"], given["weight"], **geometry)}


def _folded(device: Device, given: Named, *, relu: bool, **geometry: Any) -> Named:
    x, weight, scale = given["x"], given["weight"], given["scale"]
    mean, bias = (narrow(given[name], scale.dtype) for name in ("mean", "bias"))
    is_dense = geometry["stride"] == (1, 1) and geometry["groups"] == 1
    if is_dense and is_one_by_one(weight.shape, geometry["padding"]):
        y = kernels.gemm(
            x.reshape(math.prod(x.shape[:3]), x.shape[3]),
            weight[:, :, 0, 0].T,
            scale_b=scale,
            bias=bias - mean * scale,
            activation="relu" if relu else None,
            device=device.name,
        )
        return {"output": y.reshape(*x.shape[:3], len(weight))}
    y = kernels.conv2d(x, weight, **geometry, device=device.name)
    if relu:
        return _add_relu(device, {"x1": y, "mean1": mean, "scale1": scale, "bias1": bias})
    return {"output": batch_norm.normalise(device, y, mean, scale, bias)}


#: A convolution, a batch norm with given statistics, and perhaps a ReLU.
FOLDED_CONV = _define("fused_conv_scale_bias", _folded_specs, _folded)


def _grouped(given: Named) -> dict[str, Any]:
    """The operands as a kernel takes them, with a record in place of its fields."""
    grouped = dict(given)
    if PENDING[0] in given:
        grouped["grad_output"] = kernels.PendingGradient(*map(grouped.pop, PENDING))
    for suffix in _norm_suffixes(given):
        grouped["bn" + suffix] = kernels.SavedBatchNorm(*[grouped.pop(x + suffix) for x in SAVED])
    return grouped


def _norm_suffixes(given: Named) -> list[str]:
    return [suffix for suffix in ("", "2") if "input" + suffix in given]


def _backward_specs(given: Named, **attrs: Any) -> Named:
    x = given["input"]
    coefficients = spec((4, x.shape[-1]), wide(x.dtype))
    return {**given, "masked": x, "coefficients": coefficients, "coefficients2": coefficients}


def _backward(device: Device, given: Named, *, defer: bool, **attrs: Any) -> Named:
    if "weight" in given:
        operation, attrs = table.FUSED_BACKWARD, {"grad_add_stride": 1, **attrs}
    else:
        operation = table.NORM_BACKWARD
    found = _launch(operation, device, _grouped(given), **attrs, defer=defer)._asdict()
    found["masked"] = found["input"].masked if defer else found["residual"]
    for suffix in _norm_suffixes(given):
        for name in ("gamma" + suffix, "beta" + suffix):
            found[name] = narrow(found[name], given[name].dtype)
        if defer:
            found["coefficients" + suffix] = found["input" + suffix].coefficients
    return found


#: Each gradient has the name of its operand. ``masked``, the gradient before the ReLU, is that of
#: the residual, and with ``coefficients`` it stands for that of an input which is deferred.
BACKWARD = _define("fused_dconv_drelu_dbn", _backward_specs, _backward)
#: On a GPU: the same with no convolution.
NORM_BACKWARD = _define("fused_drelu_dbn", _backward_specs, _backward)


def _data_gradient(device: Device, given: Named, **attrs: Any) -> Named:
    return {"x": kernels.conv2d_dgrad(**_grouped(given), **attrs, device=device.name)}


def _weight_gradient(device: Device, given: Named, **attrs: Any) -> Named:
    return {"weight": kernels.conv2d_wgrad(**_grouped(given), **attrs, device=device.name)}


#: ``conv2d_dgrad`` and ``conv2d_wgrad`` of a pending gradient.
DATA_GRADIENT = _define(
    "fused_dbn_conv2d_dgrad",
    lambda given, *, input_shape, **_: {"x": spec(input_shape, given["weight"].dtype)},
    _data_gradient,
)
WEIGHT_GRADIENT = _define(
    "fused_dbn_conv2d_wgrad",
    lambda given, *, weight_shape, **_: {"weight": spec(weight_shape, given["x"].dtype)},
    _weight_gradient,
)
