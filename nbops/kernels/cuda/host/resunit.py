"""Planning the fused ResNet kernels."""

from nbops.dtypes import accumulator
from nbops.kernels import records
from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.cuda.device.epilogues import (
    ReluBackward,
    Statistics,
    SubsampledReluBackward,
    lanes_of,
)
from nbops.kernels.cuda.device.reduce import BatchNormBackward, BatchStatistics, NormGradients
from nbops.kernels.cuda.device.transforms import Affine, BatchNormGradient, ReluUnit, SavedAffine
from nbops.kernels.cuda.host.conv import Activation, Convolution
from nbops.kernels.cuda.host.plan import Plan, padded
from nbops.kernels.cuda.host.views import View
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.records import (
    BatchNormSettings,
    ConvBatchNorm,
    FusedGradients,
    PendingGradient,
    SavedBatchNorm,
    Subsampled,
)


def plan_fused_backward(
    plan: Plan,
    geometry: ConvGeometry,
    defer: bool,
    grad_output: View | PendingGradient,
    weight: View,
    bn: SavedBatchNorm,
    residual: View | None = None,
    bn2: SavedBatchNorm | None = None,
    grad_add: View | Subsampled | None = None,
    conv_input: View | None = None,
) -> FusedGradients:
    """The data gradient with mask and sums; their totals; dx; the weight gradient; its total."""
    conv = Convolution(plan, geometry, weight.dtype)
    channels, lanes = conv.padded.c, lanes_of(weight.dtype)
    saved = [SavedBatchNorm(*map(conv.like_input, norm)) for norm in (bn, bn2) if norm]
    affines = tuple(SavedAffine(lanes, s.mean, s.beta, s.gamma, s.inv_std) for s in saved)
    xs = tuple(norm.input for norm in saved)
    branches = (*xs, conv.like_input(residual)) if residual else xs
    unit = ReluUnit(affines, len(branches))
    dy = conv.output_gradient(grad_output)

    norms = tuple(_norm_gradients(plan, norm) for norm in saved)
    pixels = accumulator(weight.dtype).type(geometry.n * geometry.h * geometry.w)
    masked = plan.allocate("masked gradient", conv.padded.input_shape, weight.dtype)
    epilogue = _relu_backward(conv, masked, unit, branches, grad_add)
    conv.data_gradient(dy, weight, epilogue, BatchNormBackward(norms, channels, pixels))

    def trim(view: View) -> View:
        return plan.trimmed(view, (*view.shape[:-1], geometry.c))

    kept = trim(masked) if residual or defer else None
    grad_inputs: list[View | PendingGradient]
    if defer:
        pairs = zip((bn, bn2), norms, strict=False)
        grad_inputs = [PendingGradient(kept, s.input, trim(n.coefficients)) for s, n in pairs if s]
    else:
        # Unless it is the residual's gradient too, the masked gradient turns into dx in place.
        outputs = [] if residual else [masked]
        while len(outputs) < len(xs):
            outputs.append(plan.allocate("grad_input", masked.shape, masked.dtype))
        transform = BatchNormGradient(lanes, tuple(norm.coefficients for norm in norms), channels)
        plan.map("batch_norm_dx", transform, (masked, *xs), tuple(outputs))
        grad_inputs = [trim(output) for output in outputs]

    if conv_input and len(branches) > 1:
        activation = Activation((conv.like_input(conv_input),))
    else:
        activation = Activation(branches, unit)
    first, *others = [
        (grad_input, trim(norm.grad_gamma), trim(norm.grad_beta))
        for grad_input, norm in zip(grad_inputs, norms, strict=True)
    ]
    second = others[0] if others else (None, None, None)
    grad_weight = conv.weight_gradient(activation, dy)
    return FusedGradients(grad_weight, *first, kept if residual else None, *second)


def _relu_backward(
    conv: Convolution,
    out: View,
    unit: ReluUnit,
    branches: tuple[View, ...],
    grad_add: View | Subsampled | None,
) -> ReluBackward:
    if not isinstance(grad_add, Subsampled):
        added = (conv.like_input(grad_add),) if grad_add else ()
        return ReluBackward(out, unit, (*branches, *added))
    values, *steps = grad_add
    height, width, channels, rows, columns = (Divisor.of(int(n)) for n in (*out.shape[1:], *steps))
    inputs = (*branches, conv.like_input(values))
    return SubsampledReluBackward(
        out, unit, inputs, height, width, channels, rows, columns, *values.shape[1:3]
    )


def _norm_gradients(plan: Plan, saved: SavedBatchNorm) -> NormGradients:
    shape, dtype = saved.mean.shape, saved.mean.dtype
    return NormGradients(
        saved.mean,
        saved.inv_std,
        saved.gamma,
        grad_gamma=plan.allocate("grad_gamma", shape, dtype),
        grad_beta=plan.allocate("grad_beta", shape, dtype),
        coefficients=plan.allocate("dx coefficients", (4, *shape), dtype),
    )


def plan_conv_bn(
    plan: Plan,
    geometry: ConvGeometry,
    x: View,
    weight: View,
    prologue: records.Affine | None,
    norm: BatchNormSettings,
) -> ConvBatchNorm:
    conv = Convolution(plan, geometry, x.dtype)
    unit = ReluUnit((_affine(plan, prologue, x),), 1) if prologue else None
    out = plan.allocate("output", conv.padded.output_shape, x.dtype)
    dtype = accumulator(x.dtype)
    results = [plan.allocate(name, (conv.padded.k,), dtype) for name in ConvBatchNorm._fields[1:]]
    gamma, mean, var = map(conv.like_output, (norm.gamma, norm.running_mean, norm.running_var))
    eps, momentum = dtype.type(norm.eps), dtype.type(norm.momentum)
    statistics = BatchStatistics(gamma, mean, var, eps, momentum, *results)
    conv.forward(Activation((conv.like_input(x),), unit), weight, Statistics(out), statistics)
    return ConvBatchNorm(*(plan.trimmed(v, (*v.shape[:-1], geometry.k)) for v in (out, *results)))


def plan_scale_bias_add_relu(
    plan: Plan, x1: View, affine1: records.Affine, x2: View | None, affine2: records.Affine | None
) -> View:
    channels = padded(x1.shape[-1], x1.dtype)
    inputs = tuple(plan.with_channels(x, channels) for x in (x1, x2) if x)
    affines = tuple(_affine(plan, affine, x1) for affine in (affine1, affine2) if affine)
    out = plan.allocate("output", inputs[0].shape, x1.dtype)
    plan.map("scale_bias_add_relu", ReluUnit(affines, len(inputs)), inputs, (out,))
    return plan.trimmed(out, x1.shape)


def _affine(plan: Plan, affine: records.Affine, x: View) -> Affine:
    mean, scale, bias = (plan.with_channels(v, padded(x.shape[-1], x.dtype)) for v in affine)
    return Affine(lanes_of(x.dtype), mean, bias, scale)
