"""Convolution and its two gradients. Activations are NHWC, and weights ``[K, C, R, S]``."""

from typing import Any

from nbops.dtypes import accumulator
from nbops.kernels.call import Call, members
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.records import PendingGradient
from nbops.runtime.devices import Array


def conv2d(
    x: Any,
    weight: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    exhaustive_search: bool = False,
    device: str | None = None,
) -> Any:
    """Cross-correlate ``x [N, H, W, C]`` with ``weight [K, C, R, S]``, giving ``[N, P, Q, K]``.

    ``padding`` is a number, one per axis, one per side, ``"same"`` or ``"valid"``.
    """
    call = Call(device, {"x": x, "weight": weight})
    dtype = call.dtype("x")
    geometry = ConvGeometry.parse(call["x"].shape, call["weight"].shape, stride, padding, dilation)
    call.check_like("x", "weight", geometry.weight_shape)
    call.check_size("the result", geometry.output_shape)
    with call.running() as backend:
        if geometry.is_empty:
            return call.receive(call.zeros(geometry.output_shape, dtype))
        y = backend.conv2d(geometry, call.send("x"), call.send("weight"), exhaustive_search)
        return call.receive(y)


def conv2d_dgrad(
    grad_output: Any,
    weight: Any,
    input_shape: tuple[int, ...],
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    exhaustive_search: bool = False,
    device: str | None = None,
) -> Any:
    """The gradient of ``conv2d`` with respect to its input, of the shape ``input_shape``."""
    call = Call(device, {**gradient_members(grad_output), "weight": weight})
    dtype = call.dtype("weight")
    geometry = ConvGeometry.parse(
        input_shape, call["weight"].shape, stride, padding, dilation, ("input_shape", "weight")
    )
    check_gradient(call, "weight", geometry)
    call.check_size("the result", geometry.input_shape)
    with call.running() as backend:
        if geometry.is_empty:
            return call.receive(call.zeros(geometry.input_shape, dtype))
        dy = send_gradient(call)
        dx = backend.conv2d_dgrad(geometry, dy, call.send("weight"), exhaustive_search)
        return call.receive(dx)


def conv2d_wgrad(
    x: Any,
    grad_output: Any,
    weight_shape: tuple[int, ...],
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    exhaustive_search: bool = False,
    device: str | None = None,
) -> Any:
    """The gradient of ``conv2d`` with respect to its weight, stored channels-last."""
    call = Call(device, {"x": x, **gradient_members(grad_output)})
    dtype = call.dtype("x")
    geometry = ConvGeometry.parse(
        call["x"].shape, weight_shape, stride, padding, dilation, ("x", "weight_shape")
    )
    check_gradient(call, "x", geometry)
    call.check_size("the result", geometry.weight_shape)
    with call.running() as backend:
        if geometry.is_empty:
            return call.receive(call.zeros(geometry.weight_shape, dtype))
        dw = backend.conv2d_wgrad(geometry, call.send("x"), send_gradient(call), exhaustive_search)
        return call.receive(dw)


def gradient_members(grad_output: Any) -> dict[str, Any]:
    if isinstance(grad_output, PendingGradient):
        return members("grad_output", grad_output, PendingGradient)
    return {"grad_output": grad_output}


def check_gradient(call: Call, leader: str, geometry: ConvGeometry) -> None:
    for name in ("grad_output", "grad_output.masked", "grad_output.input"):
        call.check_like(leader, name, geometry.output_shape)
    if "grad_output.coefficients" in call:
        call.dtype("grad_output.coefficients")
        call.check_shape("grad_output.coefficients", (4, geometry.k))


def send_gradient(call: Call) -> Array | PendingGradient:
    if "grad_output" in call:
        return call.send("grad_output")
    masked = call.send("grad_output.masked")
    coefficients = call.send("grad_output.coefficients", accumulator(masked.dtype))
    return PendingGradient(masked, call.send("grad_output.input"), coefficients)
