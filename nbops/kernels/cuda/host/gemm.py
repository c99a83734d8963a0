"""Planning a GEMM: use each array in place if its rows are whole aligned chunks, else repack it."""

import math
from dataclasses import replace

from nbops.kernels.cuda.device import epilogues
from nbops.kernels.cuda.device.divisor import Divisor, round_up
from nbops.kernels.cuda.device.epilogues import Chain, Epilogue, lanes_of
from nbops.kernels.cuda.device.layouts import BatchAxis, Matrix
from nbops.kernels.cuda.device.user_epilogue import FurtherOperand, Operands, UserEpilogue
from nbops.kernels.cuda.host.plan import Plan
from nbops.kernels.cuda.host.product import Operand, Product
from nbops.kernels.cuda.host.tiled import multiply
from nbops.kernels.cuda.host.views import View, padded
from nbops.kernels.isa import device_function
from nbops.kernels.problems import GemmProblem

ACTIVATIONS = {"relu": epilogues.Relu, "gelu": epilogues.Gelu}


def plan_gemm(
    plan: Plan,
    problem: GemmProblem,
    a: View,
    b: View,
    bias: View | None,
    scale_a: View | None,
    scale_b: View | None,
    operands: tuple[View, ...] | None,
    out: View | None,
) -> View:
    shape = (*problem.batch, problem.m, problem.n)
    out = out or plan.allocate("out", shape, problem.out_dtype)
    columns = padded(problem.n, problem.out_dtype)
    stored = out
    if not _has_whole_chunks(out):
        stored = plan.allocate("padded out", (*shape[:-1], columns), problem.out_dtype)

    steps = epilogues.Pointwise()
    if scale_a:
        steps = epilogues.RowScale(steps, _row_vector(plan, scale_a))
    if scale_b:
        steps = epilogues.ColumnScale(steps, plan.packed(scale_b, (columns,)))
    if bias:
        steps = epilogues.Bias(steps, plan.packed(bias, (columns,)))
    if callable(problem.activation):
        steps = epilogues.UserFunction(steps, device_function(problem.activation))
    elif problem.activation:
        steps = ACTIVATIONS[problem.activation](steps)

    epilogue = Epilogue(stored) if steps == epilogues.Pointwise() else Chain(stored, steps)
    if problem.epilogue:
        further = Operands()
        for view in operands or ():
            further = _further_operand(plan, further, view, problem, epilogue.lanes)
        epilogue = UserEpilogue(stored, steps, device_function(problem.epilogue), further)

    # ldmatrix and wgmma transpose only 16-bit elements.
    needs_k_major = problem.dtype.itemsize == 1 or problem.tf32
    a_operand = _operand(plan, a, problem.batch, needs_k_major)
    b_operand = _operand(plan, b.swap_last_axes(), problem.batch, needs_k_major)
    product = Product(
        "gemm",
        problem.m,
        problem.n,
        problem.k,
        a_operand,
        b_operand,
        epilogue,
        _matrix(stored, problem.batch),
        math.prod(problem.batch),
        problem.tf32,
    )
    multiply(plan, product if scale_a or problem.epilogue else _batch_as_rows(product))
    return out if stored is out else plan.unpack(stored, out)


def _has_whole_chunks(view: View) -> bool:
    lanes = lanes_of(view.dtype)
    leading = zip(view.shape[:-1], view.strides[:-1], strict=True)
    rows_align = view.aligned and all(size == 1 or stride % lanes == 0 for size, stride in leading)
    return rows_align and view.strides[-1] == 1 and view.shape[-1] % lanes == 0


def _operand(plan: Plan, view: View, batch: tuple[int, ...], needs_k_major: bool) -> Operand:
    """``view`` is ``[..., M or N, K]``."""
    distinct = [
        size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True)
    ]
    view = replace(view, shape=(*distinct[:-2], *view.shape[-2:]))
    outer_is_nearer = view.shape[-2] > 1 and abs(view.strides[-2]) < abs(view.strides[-1])
    k_major = needs_k_major or _has_whole_chunks(view) or not outer_is_nearer
    if not k_major:
        view = view.swap_last_axes()
    if not _has_whole_chunks(view):
        view = plan.in_chunks(view)
    return Operand((view,), _matrix(view, batch), k_major)


def _further_operand(
    plan: Plan, before: Operands, view: View, problem: GemmProblem, lanes: int
) -> Operands:
    """Nothing is copied for an axis along which it is broadcast."""
    ones = (1,) * (2 - len(view.shape))
    axes = list(zip(ones + view.shape, ones + view.strides, strict=True))
    shape = tuple(size if stride else 1 for size, stride in axes)
    view = replace(view, shape=shape, strides=tuple(stride for _, stride in axes), axes=None)
    if shape[-1] == 1:
        return FurtherOperand(before, view, _matrix(view, problem.batch), 1)
    if not _has_whole_chunks(view) or shape[-1] % lanes:
        columns = round_up(shape[-1], max(lanes, lanes_of(view.dtype)))
        view = plan.packed(view, (*shape[:-1], columns))
    return FurtherOperand(before, view, _matrix(view, problem.batch), lanes)


def _matrix(view: View, batch: tuple[int, ...]) -> Matrix:
    """With batch axes merged wherever one stride walks both."""
    own = [stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]
    strides = [0] * (len(batch) + 2 - len(own)) + own
    axes: list[tuple[int, int]] = []
    for size, stride in zip(batch[::-1], strides[-3::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size > 1:
            axes.append((size, stride))
    merged = tuple(BatchAxis(Divisor.of(size), stride) for size, stride in axes)
    return Matrix(own[-2], merged) if merged else Matrix(own[-2])


def _batch_as_rows(product: Product) -> Product:
    """A stack of matrices times one matrix is a single taller product, with fuller tiles."""

    def stacks(layout: object, stride_per_row: int) -> bool:
        assert isinstance(layout, Matrix)
        return [axis.stride for axis in layout.batch] == [
            stride_per_row * product.m * layout.stride
        ]

    a, b, result = product.a.layout, product.b.layout, product.result
    if not (product.a.k_major and stacks(a, 1) and stacks(result, 1) and stacks(b, 0)):
        return product
    return replace(product, m=product.m * product.batches, batches=1)


def _row_vector(plan: Plan, view: View) -> View:
    """Read one element at a time, so it needs no padding."""
    if view.strides == (1,):
        return view
    return plan.in_chunks(view)
