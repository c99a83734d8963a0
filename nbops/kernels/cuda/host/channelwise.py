"""Planning batch norm, ReLU and max pooling where no convolution takes them in."""

import math
from dataclasses import replace

from nbops.dtypes import UINT8, accumulator
from nbops.kernels.cuda.device.divisor import Divisor, ceil_div
from nbops.kernels.cuda.device.epilogues import Epilogue, lanes_of
from nbops.kernels.cuda.device.norm_epilogues import StoredStatistics
from nbops.kernels.cuda.device.norm_finishers import MeanAndVariance
from nbops.kernels.cuda.device.pooling import MaxPool, MaxUnpool, NormUnpool, PoolAxis
from nbops.kernels.cuda.device.reduce import Finisher, Pixels, Reduce, ToPartials
from nbops.kernels.cuda.device.transforms import (
    RELU_UNITS,
    BatchNormGradient,
    Keep,
    KeepWithMask,
    Normalise,
    ReluUnit,
    ScaleBias,
    Sink,
    Transform,
)
from nbops.kernels.cuda.host.plan import Plan
from nbops.kernels.cuda.host.views import View
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.problems import ConvProblem, ElementwiseProblem
from nbops.kernels.records import Affine, Kept, Moments, Pooled

_PoolFields = tuple[int, int, View, View, View, PoolAxis, PoolAxis, Divisor]

_TOTALS_HEIGHT = 32  # rows of threads, which leaves each a whole cache line


def add_totals(plan: Plan, name: str, source: View, epilogue: Epilogue, finisher: Finisher) -> None:
    """Pass a packed array through an epilogue, and finish its totals for each channel."""
    monoid, channels, elements = epilogue.monoid, source.shape[-1], math.prod(source.shape)
    assert monoid is not None
    columns = plan.spec.sms * plan.spec.threads_per_sm // 2 // _TOTALS_HEIGHT * monoid.lanes
    side_by_side = ceil_div(min(columns, ceil_div(elements, 4 * _TOTALS_HEIGHT)), channels)
    size, divisor = side_by_side * channels, Divisor.of(channels)
    partials = plan.allocate(
        "column workspace", (side_by_side, monoid.parts, channels), monoid.dtype
    )
    pixels = Pixels(monoid, ceil_div(elements, size), size, epilogue, source, elements, divisor)
    plan.launch(name, Reduce.of(pixels, ToPartials(monoid, partials, divisor), _TOTALS_HEIGHT))
    plan.launch(f"{name}_reduce", Reduce.of_partials(monoid.narrowed(), partials, finisher))


def plan_statistics(plan: Plan, problem: ElementwiseProblem, x: View) -> Moments:
    packed = plan.in_chunks(x)
    totals = [plan.allocate(n, packed.shape[-1:], accumulator(x.dtype)) for n in Moments._fields]
    add_totals(plan, "batch_statistics", packed, StoredStatistics(packed), MeanAndVariance(*totals))
    return Moments(*(plan.trimmed(total, x.shape[-1:]) for total in totals))


def plan_normalise(plan: Plan, problem: ElementwiseProblem, x: View, **vectors: View) -> View:
    packed, affine = plan.in_chunks(x), _scale_bias(plan, Affine.among(vectors), x)
    out = plan.allocate("output", packed.shape, x.dtype)
    plan.map("normalise", Normalise(affine), (packed,), (Keep(out),))
    return plan.trimmed(out, x.shape)


def plan_scale_bias_add_relu(
    plan: Plan, problem: ElementwiseProblem, x1: View, x2: View | None, **vectors: View
) -> View | Kept:
    inputs = tuple(plan.in_chunks(x) for x in (x1, x2) if x)
    unit = relu_unit(
        plan, problem.activation, inputs, Affine.among(vectors, "1"), Affine.among(vectors, "2")
    )
    keep = keeper(plan, "output", inputs[0], unit, "mask" in problem.keeps)
    plan.map("scale_bias_add_relu", unit, inputs, (keep,))
    output = plan.trimmed(keep.out, x1.shape)
    return Kept(output, output, getattr(keep, "mask", None)) if problem.keeps else output


def relu_unit(
    plan: Plan, activation: str, inputs: tuple[View, ...], *affines: Affine | None
) -> ReluUnit:
    given = tuple(_scale_bias(plan, affine, inputs[0]) for affine in affines if affine)
    return RELU_UNITS[activation](given, len(inputs))


def keeper(plan: Plan, name: str, like: View, unit: ReluUnit, with_mask: bool) -> Keep:
    out, (*pixels, channels) = plan.allocate(name, like.shape, like.dtype), like.shape
    if not with_mask:
        return Keep(out)
    mask = plan.allocate("mask", (*pixels, channels // lanes_of(like.dtype)), UINT8)
    return KeepWithMask(out, mask, replace(unit, affines=()))  # which needs no vectors


def _scale_bias(plan: Plan, affine: Affine, x: View) -> ScaleBias:
    return ScaleBias(lanes_of(x.dtype), *(plan.in_chunks(vector, x.dtype) for vector in affine))


def plan_max_pool(plan: Plan, problem: ConvProblem, x: View, **vectors: View) -> Pooled:
    packed, affine, shape = plan.in_chunks(x), Affine.among(vectors), problem.geometry.output_shape
    wide = *shape[:3], packed.shape[3]
    out, winners = plan.allocate("output", wide, x.dtype), plan.allocate("winners", wide, UINT8)
    picked = plan.allocate("picked", wide, x.dtype) if "picked" in problem.keeps else None
    unit = relu_unit(plan, problem.activation, (packed,), affine) if affine else Transform()
    fields = _pool_fields(problem.geometry, packed, out, winners)
    plan.launch("max_pool", MaxPool(*fields, unit, Keep(picked) if picked else Sink()))
    return Pooled(plan.trimmed(out, shape), winners, picked and plan.trimmed(picked, shape))


def plan_max_unpool(
    plan: Plan,
    problem: ConvProblem,
    grad_output: View,
    winners: View,
    input: View | None,
    coefficients: View | None,
) -> View:
    pool, dtype, gradient = problem.geometry, problem.dtype, plan.in_chunks(grad_output)
    out = plan.allocate("grad_input", (*pool.input_shape[:3], gradient.shape[3]), dtype)
    fields = _pool_fields(pool, gradient, out, winners)
    if input and coefficients:
        norm = BatchNormGradient(fields[1], (plan.in_chunks(coefficients, dtype),), out.shape[3])
        share = accumulator(dtype).type(pool.p * pool.q / (pool.h * pool.w))
        plan.launch(
            "max_unpool", NormUnpool(*fields, norm, plan.in_chunks(input), share, 1 / share)
        )
    else:
        plan.launch("max_unpool", MaxUnpool(*fields))
    return plan.trimmed(out, pool.input_shape)


def _pool_fields(pool: ConvGeometry, source: View, out: View, winners: View) -> _PoolFields:
    axes = zip(
        (pool.h, pool.w), (pool.p, pool.q), pool.padding, (pool.r, pool.s), pool.stride, strict=True
    )
    y, x = (
        PoolAxis(Divisor.of(size), Divisor.of(positions), padding[0], taps, stride)
        for size, positions, padding, taps, stride in axes
    )
    lanes = lanes_of(out.dtype)
    chunks = Divisor.of(out.shape[3] // lanes)
    return math.prod(out.shape) // lanes, lanes, source, out, winners, y, x, chunks
