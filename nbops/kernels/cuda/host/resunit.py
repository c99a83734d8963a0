"""Planning the fused ResNet kernels."""

from nbops.dtypes import accumulator
from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.cuda.device.epilogues import Pointwise, lanes_of
from nbops.kernels.cuda.device.norm_epilogues import (
    RecomputedGate,
    ReluBackward,
    Statistics,
    SubsampledReluBackward,
)
from nbops.kernels.cuda.device.reduce import BatchNormBackward, BatchStatistics, NormGradients
from nbops.kernels.cuda.device.transforms import (
    BatchNormGradient,
    Keep,
    ReluUnit,
    SavedScaleBias,
    ScaleBias,
    Sink,
)
from nbops.kernels.cuda.host.conv import Activation, Convolution
from nbops.kernels.cuda.host.plan import Plan
from nbops.kernels.cuda.host.views import View, padded
from nbops.kernels.problems import ConvProblem, ElementwiseProblem
from nbops.kernels.records import (
    Affine,
    ConvBatchNorm,
    FusedGradients,
    PendingGradient,
    SavedBatchNorm,
)


def plan_fused_backward(
    plan: Plan,
    problem: ConvProblem,
    grad_output: View | PendingGradient,
    weight: View,
    bn: SavedBatchNorm,
    residual: View | None,
    bn2: SavedBatchNorm | None,
    grad_add: View | None,
    conv_input: View | None,
) -> FusedGradients:
    """Plan dgrad with the ReLU mask and batch-norm sums, their totals, dx, and then wgrad."""
    conv, geometry, defer = Convolution(plan, problem), problem.geometry, problem.defer
    channels, lanes = conv.padded.c, lanes_of(weight.dtype)
    saved = [SavedBatchNorm(*map(conv.like_input, norm)) for norm in (bn, bn2) if norm]
    affines = tuple(SavedScaleBias(lanes, s.mean, s.gamma, s.beta, s.inv_std) for s in saved)
    xs = tuple(norm.input for norm in saved)
    branches = (*xs, conv.like_input(residual)) if residual else xs
    unit = ReluUnit(affines, len(branches))
    dy = conv.output_gradient(grad_output)
    if geometry.is_pointwise:  # the same bytes, and the weight gradient has no prologue
        dy = dy.kept(plan, "formed gradient")
    activation = (
        Activation((conv.like_input(conv_input),)) if conv_input else Activation(branches, unit)
    )
    if not conv.transforms_patches:
        activation = activation.kept(plan, "activation")
    gate = RecomputedGate(unit, activation.keep or Sink())

    norms = tuple(_norm_gradients(plan, norm) for norm in saved)
    pixels = accumulator(weight.dtype).type(geometry.n * geometry.h * geometry.w)
    masked = plan.allocate("masked gradient", conv.padded.input_shape, weight.dtype)
    epilogue = _relu_backward(
        conv, masked, gate, saved, branches, grad_add, problem.grad_add_stride
    )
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
        plan.map("batch_norm_dx", transform, (masked, *xs), tuple(map(Keep, outputs)))
        grad_inputs = [trim(output) for output in outputs]

    first, *others = [
        (grad_input, trim(norm.grad_gamma), trim(norm.grad_beta))
        for grad_input, norm in zip(grad_inputs, norms, strict=True)
    ]
    second = others[0] if others else (None, None, None)
    grad_weight = conv.weight_gradient(activation.stored, dy.stored)
    return FusedGradients(grad_weight, *first, kept if residual else None, *second)


def _relu_backward(
    conv: Convolution,
    out: View,
    gate: RecomputedGate,
    saved: list[SavedBatchNorm],
    branches: tuple[View, ...],
    grad_add: View | None,
    steps: tuple[int, int],
) -> ReluBackward:
    inputs = (*branches, conv.like_input(grad_add)) if grad_add else branches
    fields = out, Pointwise(), gate, tuple(norm.mean for norm in saved), inputs, bool(grad_add)
    if grad_add is None or steps == (1, 1):
        return ReluBackward(*fields)
    height, width, channels, rows, columns = (Divisor.of(n) for n in (*out.shape[1:], *steps))
    return SubsampledReluBackward(
        *fields, height, width, channels, rows, columns, *grad_add.shape[1:3]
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
    plan: Plan, problem: ConvProblem, x: View, weight: View, **vectors: View
) -> ConvBatchNorm:
    conv, prologue = Convolution(plan, problem), Affine.among(vectors)
    unit = ReluUnit((_scale_bias(plan, prologue, x),), 1) if prologue else None
    out = plan.allocate("output", conv.padded.output_shape, x.dtype)
    dtype, k = accumulator(x.dtype), problem.geometry.k
    results = [plan.allocate(name, (conv.padded.k,), dtype) for name in ConvBatchNorm._fields[1:]]
    gamma, mean, var = (
        conv.like_output(vectors[name]) for name in ("gamma", "running_mean", "running_var")
    )
    eps, momentum = dtype.type(problem.eps), dtype.type(problem.momentum)
    statistics = BatchStatistics(gamma, mean, var, eps, momentum, *results)
    conv.forward(Activation((conv.like_input(x),), unit), weight, Statistics(out), statistics)
    return ConvBatchNorm(*(plan.trimmed(v, (*v.shape[:-1], k)) for v in (out, *results)))


def plan_scale_bias_add_relu(
    plan: Plan, problem: ElementwiseProblem, x1: View, x2: View | None, **vectors: View
) -> View:
    channels = padded(x1.shape[-1], x1.dtype)
    inputs = tuple(plan.with_channels(x, channels) for x in (x1, x2) if x)
    affines = (Affine.among(vectors, suffix) for suffix in "12")
    unit = ReluUnit(tuple(_scale_bias(plan, each, x1) for each in affines if each), len(inputs))
    out = plan.allocate("output", inputs[0].shape, x1.dtype)
    plan.map("scale_bias_add_relu", unit, inputs, (Keep(out),))
    return plan.trimmed(out, x1.shape)


def _scale_bias(plan: Plan, affine: Affine, x: View) -> ScaleBias:
    vectors = (plan.with_channels(v, padded(x.shape[-1], x.dtype)) for v in affine)
    return ScaleBias(lanes_of(x.dtype), *vectors)
