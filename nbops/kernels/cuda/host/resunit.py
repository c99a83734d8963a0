"""Planning the fused ResNet kernels."""

import math
from typing import Any

from nbops.dtypes import accumulator
from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.cuda.device.epilogues import Pointwise, lanes_of
from nbops.kernels.cuda.device.norm_epilogues import (
    Gate,
    MaskGate,
    NormBackward,
    RecomputedGate,
    ReluBackward,
    Statistics,
    SubsampledReluBackward,
)
from nbops.kernels.cuda.device.norm_finishers import (
    BatchNormBackward,
    BatchStatistics,
    NormGradients,
)
from nbops.kernels.cuda.device.transforms import (
    RELU_UNITS,
    BatchNormGradient,
    Keep,
    SavedScaleBias,
    Sink,
)
from nbops.kernels.cuda.host.channelwise import add_totals, keeper, relu_unit
from nbops.kernels.cuda.host.conv import Activation
from nbops.kernels.cuda.host.conv_plans import convolution
from nbops.kernels.cuda.host.plan import Plan
from nbops.kernels.cuda.host.views import View
from nbops.kernels.problems import ConvProblem, ElementwiseProblem
from nbops.kernels.records import (
    Affine,
    ConvBatchNorm,
    FusedGradients,
    Kept,
    PendingGradient,
    SavedBatchNorm,
)

_MANY_CHANNELS = 256  # past which DRAM no longer binds a pointwise data gradient


class _UnitBackward:
    """The backward of a ReLU and its batch norms, in the epilogue of what makes its gradient."""

    def __init__(
        self,
        plan: Plan,
        activation: str,
        bn: SavedBatchNorm,
        bn2: SavedBatchNorm | None = None,
        residual: View | None = None,
        mask: View | None = None,
    ) -> None:
        self.plan, self.dtype, self.mask = plan, bn.input.dtype, mask
        self.given = [norm for norm in (bn, bn2) if norm]
        self.has_residual = bool(residual or (mask and not bn2))
        self.saved = [SavedBatchNorm(*map(self._packed, norm)) for norm in self.given]
        self.xs = tuple(norm.input for norm in self.saved)
        self.shape, self.lanes = self.xs[0].shape, lanes_of(self.dtype)
        self.branches = (*self.xs, self._packed(residual)) if residual else self.xs
        vectors = ((s.mean, s.gamma, s.beta, s.inv_std) for s in self.saved)
        affines = tuple(SavedScaleBias(self.lanes, *each) for each in vectors)
        self.unit = RELU_UNITS[activation](affines, len(self.branches))
        self.norms = tuple(map(self._norm_gradients, self.saved))
        pixels = accumulator(self.dtype).type(math.prod(self.shape[:-1]))
        self.finisher = BatchNormBackward(self.norms, self.shape[-1], pixels)

    def epilogue(
        self, keep: Keep | None = None, grad_add: View | None = None, steps: Any = (1, 1)
    ) -> ReluBackward:
        """``keep`` gets the ReLU's result."""
        gate = MaskGate(self.mask) if self.mask else RecomputedGate(self.unit, keep or Sink())
        inputs = (*self.branches, self._packed(grad_add)) if grad_add else self.branches
        out = self.plan.allocate("masked gradient", self.shape, self.dtype)
        fields = out, Pointwise(), gate, tuple(s.mean for s in self.saved), inputs, bool(grad_add)
        if grad_add is None or steps == (1, 1):
            return ReluBackward(*fields)
        height, width, channels, rows, columns = map(Divisor.of, (*self.shape[1:], *steps))
        return SubsampledReluBackward(
            *fields, height, width, channels, rows, columns, *grad_add.shape[1:3]
        )

    def gradients(self, masked: View, defer: bool, may_overwrite: bool = True) -> FusedGradients:
        """All but the weight's, once the totals are finished."""
        kept = self._trimmed(masked) if self.has_residual or defer else None
        grad_inputs: list[View | PendingGradient]
        if defer:
            pairs = zip(self.given, self.norms, strict=True)
            grad_inputs = [
                PendingGradient(kept, s.input, self._trimmed(n.coefficients)) for s, n in pairs
            ]
        else:
            # Unless it is the residual's gradient too, the masked gradient turns into dx in place.
            outputs = [masked] if may_overwrite and not self.has_residual else []
            while len(outputs) < len(self.xs):
                outputs.append(self.plan.allocate("grad_input", self.shape, self.dtype))
            coefficients = tuple(norm.coefficients for norm in self.norms)
            transform = BatchNormGradient(self.lanes, coefficients, self.shape[-1])
            self.plan.map("batch_norm_dx", transform, (masked, *self.xs), tuple(map(Keep, outputs)))
            grad_inputs = list(map(self._trimmed, outputs))
        first, *others = [
            (grad_input, self._trimmed(norm.grad_gamma), self._trimmed(norm.grad_beta))
            for grad_input, norm in zip(grad_inputs, self.norms, strict=True)
        ]
        second = others[0] if others else (None, None, None)
        return FusedGradients(None, *first, kept if self.has_residual else None, *second)

    def _packed(self, view: View) -> View:
        return self.plan.in_chunks(view, self.dtype)

    def _trimmed(self, view: View) -> View:
        return self.plan.trimmed(view, (*view.shape[:-1], self.given[0].input.shape[-1]))

    def _norm_gradients(self, saved: SavedBatchNorm) -> NormGradients:
        shape, dtype = saved.mean.shape, saved.mean.dtype
        return NormGradients(
            saved.mean,
            saved.inv_std,
            saved.gamma,
            grad_gamma=self.plan.allocate("grad_gamma", shape, dtype),
            grad_beta=self.plan.allocate("grad_beta", shape, dtype),
            coefficients=self.plan.allocate("dx coefficients", (4, *shape), dtype),
        )


def plan_fused_backward(
    plan: Plan,
    problem: ConvProblem,
    grad_output: View | PendingGradient,
    weight: View,
    grad_add: View | None,
    conv_input: View | None,
    **unit: Any,
) -> FusedGradients:
    """Plan dgrad with the ReLU mask and batch-norm sums, their totals, dx, and then wgrad."""
    conv, backward = convolution(plan, problem), _UnitBackward(plan, problem.activation, **unit)
    geometry = problem.geometry
    is_large = geometry.k >= _MANY_CHANNELS and geometry.c > _MANY_CHANNELS
    dy = conv.output_gradient(grad_output, is_reread=is_large or not geometry.is_pointwise)
    if (
        geometry.is_pointwise and geometry.groups == 1
    ):  # the same bytes, and the weight gradient has no prologue
        dy = dy.kept(plan, "formed gradient")
    activation = (
        Activation((conv.packed(conv_input),))
        if conv_input
        else Activation(backward.branches, backward.unit)
    )
    if not conv.transforms_patches:
        activation = activation.kept(plan, "activation")
    epilogue = backward.epilogue(activation.keep, grad_add, problem.grad_add_stride)
    conv.data_gradient(dy, weight, epilogue, backward.finisher)
    gradients = backward.gradients(epilogue.out, problem.defer)
    return gradients._replace(weight=conv.weight_gradient(activation.stored, dy.stored))


def plan_norm_backward(
    plan: Plan, problem: ElementwiseProblem, grad_output: View, **unit: Any
) -> FusedGradients:
    """The same with no convolution."""
    backward, g = _UnitBackward(plan, problem.activation, **unit), plan.in_chunks(grad_output)
    if problem.relu:
        epilogue = backward.epilogue()
    else:
        (norm,) = backward.saved
        epilogue = NormBackward(g, Pointwise(), Gate(), (norm.mean,), (norm.input,), False)
    add_totals(plan, "batch_norm_sums", g, epilogue, backward.finisher)
    return backward.gradients(epilogue.out, problem.defer, may_overwrite=problem.relu)


def plan_conv_bn(
    plan: Plan, problem: ConvProblem, x: View, weight: View, x2: View | None, **vectors: View
) -> ConvBatchNorm | Kept:
    conv, keep = convolution(plan, problem), None
    if prologue := Affine.among(vectors):
        inputs = tuple(conv.packed(each) for each in (x, x2) if each)
        unit = relu_unit(plan, problem.activation, inputs, prologue, Affine.among(vectors, "2"))
        if problem.keeps:
            keep = keeper(plan, "activation", inputs[0], unit, "mask" in problem.keeps)
        activation = Activation(inputs, unit, keep)
    else:
        activation = conv.image(x)
    out = plan.allocate("output", conv.padded.output_shape, x.dtype)
    dtype, k = accumulator(x.dtype), problem.geometry.k
    results = [plan.allocate(name, (conv.padded.k,), dtype) for name in ConvBatchNorm._fields[1:]]
    gamma, mean, var = (conv.packed(vectors[n]) for n in ("gamma", "running_mean", "running_var"))
    eps, momentum = dtype.type(problem.eps), dtype.type(problem.momentum)
    statistics = BatchStatistics(gamma, mean, var, eps, momentum, *results)
    conv.forward(activation, weight, Statistics(out), statistics)
    result = ConvBatchNorm(*(plan.trimmed(v, (*v.shape[:-1], k)) for v in (out, *results)))
    if keep is None:
        return result
    return Kept(result, plan.trimmed(keep.out, x.shape), getattr(keep, "mask", None))
