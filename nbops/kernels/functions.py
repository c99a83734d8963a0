"""The public kernel functions. Activations are NHWC, and weights ``[K, C / groups, R, S]``.

Each hands its arguments, by name, to its entry in the table of operations.
"""

from collections.abc import Callable, Sequence
from typing import Any

from nbops import flags
from nbops.kernels.dispatch import run
from nbops.kernels.operations import table
from nbops.kernels.records import ConvBatchNorm, FusedGradients, SavedBatchNorm


def gemm(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    activation: str | Callable[[Any], Any] | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
    out: Any = None,
    out_dtype: Any = None,
    tf32: bool | None = None,
    config: Any = None,
    device: str | None = None,
) -> Any:
    """``activation(a @ b * scale_a[:, None] * scale_b + bias)``, rounded once.

    ``a`` is ``[..., M, K]`` and ``b`` is ``[..., K, N]``; their batch axes broadcast.
    ``activation`` is ``"relu"``, ``"gelu"`` or a Python function of one number. A scale may be one
    number. int8 operands give exact int32 or, with anything further, float32, as 8-bit floats do.
    ``tf32`` lets a GPU round float32 operands for its tensor cores, and defaults to
    ``FLAGS_allow_tf32``.

    ``epilogue(x, row, column, *elements)`` has the last word on each element ``x``. It gets the
    element in that place of each of ``operands``, float arrays that broadcast to the result.
    """
    tf32 = flags.value("allow_tf32") if tf32 is None else tf32
    if not isinstance(operands, tuple | list):
        raise TypeError(f"operands must be a tuple of arrays, got {type(operands).__name__}")
    operands = tuple(operands) or None  # type: ignore[assignment]
    return run(table.GEMM, locals())


def conv2d(
    x: Any,
    weight: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    groups: int = 1,
    exhaustive_search: bool = False,
    device: str | None = None,
) -> Any:
    """Cross-correlate ``x [N, H, W, C]`` with ``weight [K, C, R, S]``, giving ``[N, P, Q, K]``.

    ``padding`` is a number, one per axis, one per side, ``"same"`` or ``"valid"``. With
    ``groups``, the weight is ``[K, C / groups, R, S]``, and each share of the filters reads its
    own share of the channels.
    """
    return run(table.CONV2D, locals())


def conv2d_dgrad(
    grad_output: Any,
    weight: Any,
    input_shape: tuple[int, ...],
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    groups: int = 1,
    exhaustive_search: bool = False,
    device: str | None = None,
) -> Any:
    """The gradient of ``conv2d`` with respect to its input, of the shape ``input_shape``."""
    return run(table.CONV2D_DGRAD, locals())


def conv2d_wgrad(
    x: Any,
    grad_output: Any,
    weight_shape: tuple[int, ...],
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    groups: int = 1,
    exhaustive_search: bool = False,
    device: str | None = None,
) -> Any:
    """The gradient of ``conv2d`` with respect to its weight, stored channels-last."""
    return run(table.CONV2D_WGRAD, locals())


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
    groups: int = 1,
    activation: str = "relu",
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
    As in the other fused kernels, ``activation`` may be ``"relu6"``.
    """
    return run(table.FUSED_BACKWARD, locals())


def fused_scale_bias_relu_conv_bn(
    x: Any,
    weight: Any,
    gamma: Any,
    beta: Any,
    running_mean: Any,
    running_var: Any,
    *,
    scale: Any = None,
    bias: Any = None,
    mean: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: str = "relu",
    eps: float = 1e-5,
    momentum: float = 0.1,
    exhaustive_search: bool = False,
    device: str | None = None,
) -> ConvBatchNorm:
    """Convolve ``relu((x - mean) * scale + bias)``, or ``x``, and take the result's statistics.

    The output is not normalised: the next kernel does that with ``.mean``, ``.scale`` and
    ``beta``. The running statistics are returned, not updated in place.
    """
    return run(table.CONV_BN, locals())


def fused_scale_bias_add_relu(
    x1: Any,
    scale1: Any,
    bias1: Any,
    x2: Any = None,
    scale2: Any = None,
    bias2: Any = None,
    *,
    mean1: Any = None,
    mean2: Any = None,
    activation: str = "relu",
    device: str | None = None,
) -> Any:
    """``relu((x1 - mean1) * scale1 + bias1 + x2)``, with channels last.

    Given ``scale2`` and ``bias2``, ``x2`` is first normalised in the same way.
    """
    return run(table.SCALE_BIAS_ADD_RELU, locals())
