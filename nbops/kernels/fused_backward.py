"""The backward of batch norm, ReLU and convolution, in one call."""

import dataclasses
from typing import Any

from nbops.dtypes import accumulator
from nbops.kernels.backend import Backend
from nbops.kernels.call import Call, members, present
from nbops.kernels.conv import check_gradient, gradient_members, send_gradient
from nbops.kernels.geometry import ConvGeometry, as_pair
from nbops.kernels.records import FusedGradients, PendingGradient, SavedBatchNorm, Subsampled

_VECTORS = SavedBatchNorm._fields[1:]


def fused_dconv_drelu_dbn(
    grad_output: Any,
    weight: Any,
    bn: SavedBatchNorm,
    *,
    residual: Any = None,
    bn2: SavedBatchNorm | None = None,
    grad_add: Any = None,
    grad_add_stride: Any = 1,
    conv_input: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    defer: bool = False,
    exhaustive_search: bool = False,
    device: str | None = None,
) -> FusedGradients:
    """The gradients of ``conv2d(relu(z), weight)``, with batch norms in training mode.

    ``z`` is ``bn(input)``, plus ``residual`` (shortcut mode) or ``bn2(input2)`` (dual mode).
    ``grad_add`` is the gradient that reaches ``relu(z)`` from another consumer, which read
    only every ``grad_add_stride``-th row and column. ``conv_input`` is the saved ``relu(z)``,
    recomputed when absent. With ``defer``, ``.input`` and ``.input2`` come back as
    ``PendingGradient``, which the previous layer's backward takes as ``grad_output``.
    """
    if residual is not None and bn2 is not None:
        raise ValueError("pass residual (shortcut mode) or bn2 (dual mode), not both")
    given = gradient_members(grad_output) | {"weight": weight} | members("bn", bn, SavedBatchNorm)
    if bn2 is not None:
        given |= members("bn2", bn2, SavedBatchNorm)
    given |= present(residual=residual, grad_add=grad_add, conv_input=conv_input)
    call = Call(device, given)
    geometry = _validate(call, stride, padding, dilation)
    steps = as_pair(grad_add_stride, "grad_add_stride", 1)
    n, h, w, c = geometry.input_shape
    call.check_like("bn.input", "grad_add", (n, -(-h // steps[0]), -(-w // steps[1]), c))
    with call.running() as backend:
        if call["bn.input"].size == 0:
            return call.receive(_no_gradients(call, geometry, defer))
        return call.receive(_run(call, backend, geometry, steps, defer, exhaustive_search))


def _validate(call: Call, stride: Any, padding: Any, dilation: Any) -> ConvGeometry:
    call.dtype("bn.input")
    shapes = call["bn.input"].shape, call["weight"].shape
    geometry = ConvGeometry.parse(*shapes, stride, padding, dilation, ("bn.input", "weight"))
    call.check_like("bn.input", "weight", geometry.weight_shape)
    check_gradient(call, "bn.input", geometry)
    for name in ("residual", "bn2.input", "conv_input"):
        call.check_like("bn.input", name)
    call.check_vectors(geometry.c, *(f"{bn}.{name}" for bn in ("bn", "bn2") for name in _VECTORS))
    return geometry


def _send_norm(call: Call, name: str) -> SavedBatchNorm:
    x = call.send(f"{name}.input")
    vectors = (call.send(f"{name}.{vector}", accumulator(x.dtype)) for vector in _VECTORS)
    return SavedBatchNorm(x, *vectors)


def _run(
    call: Call,
    backend: Backend,
    geometry: ConvGeometry,
    steps: tuple[int, int],
    defer: bool,
    search: bool,
) -> FusedGradients:
    dtype = call["weight"].dtype
    if geometry.k:
        grad_output, weight = send_gradient(call), call.send("weight")
    else:  # grad_add still flows, so stand in one filter that adds nothing to it
        geometry = dataclasses.replace(geometry, k=1)
        grad_output = call.zeros(geometry.output_shape, dtype)
        weight = call.zeros(geometry.weight_shape, dtype)
    grad_add = call.send("grad_add")
    gradients = backend.fused_backward(
        geometry,
        grad_output,
        weight,
        _send_norm(call, "bn"),
        call.send("residual"),
        _send_norm(call, "bn2") if "bn2.input" in call else None,
        grad_add if grad_add is None or steps == (1, 1) else Subsampled(grad_add, *steps),
        call.send("conv_input"),
        bool(defer),
        search,
    )
    return gradients if call["weight"].size else gradients._replace(weight=gradients.weight[:0])


def _no_gradients(call: Call, geometry: ConvGeometry, defer: bool) -> FusedGradients:
    dtype = call["weight"].dtype
    sums = accumulator(dtype)
    empty = call.zeros(geometry.input_shape, dtype)
    dx = PendingGradient(empty, empty, call.zeros((4, geometry.c), sums)) if defer else empty
    dgamma, dbeta, dgamma2, dbeta2 = call.zeros((4, geometry.c), sums)
    second = (dx, dgamma2, dbeta2) if "bn2.input" in call else (None, None, None)
    residual = empty if "residual" in call else None
    dw = call.zeros(geometry.weight_shape, dtype)
    return FusedGradients(dw, dx, dgamma, dbeta, residual, *second)
