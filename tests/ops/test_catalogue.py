"""What every op is held to."""

import ml_dtypes
import numpy as np
import pytest
import torch

import nbops
from nbops import ops, passes
from nbops.ir import REGISTRY
from nbops.transforms.batching_rules import rule_for
from tests.ops.catalogue import CASES

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def upstream(shape, dtype=np.float64):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


def with_gradients(function):
    def both(g, *inputs):
        y, pullback = nbops.vjp(function, *inputs)
        return y, *pullback(g)

    return both


def expected(case, arrays, g=None):
    """The upstream gradient, then PyTorch's result and gradients in float64."""
    inputs = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in arrays]
    y = case.reference(*inputs)
    g = upstream(y.shape, arrays[0].dtype) if g is None else g
    gradients = torch.autograd.grad(y, inputs, torch.tensor(g.astype(np.float64)))
    return g, [part.detach().numpy() for part in (y, *gradients)]


def assert_all_close(found, wanted, tolerance=1e-11):
    for a, b in zip(found, wanted, strict=True):
        assert a.shape == b.shape
        scale = max(np.abs(b).max(initial=0), 1)
        np.testing.assert_allclose(np.asarray(a, np.float64), b, rtol=0, atol=tolerance * scale)


@each_case
def test_value_and_gradients_match_pytorch(case):
    arrays = case.arrays()
    g, wanted = expected(case, arrays)
    assert_all_close(with_gradients(case.function)(g, *arrays), wanted)
    assert_all_close([case.function(*map(nbops.tensor, arrays))], wanted[:1])


@each_case
def test_finite_differences_to_second_order(case):
    assert nbops.testing.gradcheck(case.function, *case.arrays(), order=2, forward=True)


@each_case
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-2), (ml_dtypes.bfloat16, 6e-2)]
)
def test_dtype_is_kept(case, dtype, tolerance):
    arrays = case.arrays(dtype)
    g, wanted = expected(case, arrays)
    program = nbops.trace(with_gradients(case.function), g, *arrays)
    for run in (with_gradients(case.function), program, passes.decompose(program)):
        found = run(g, *arrays)
        assert {part.dtype for part in found} == {np.dtype(dtype)}
        assert_all_close(found, wanted, tolerance)


@each_case
def test_one_symbolic_program_serves_every_size_whole_or_decomposed(case):
    specs = [nbops.Spec(shape, "float64") for shape in case.shapes]
    (result,) = nbops.trace(case.function, *specs).outputs
    program = nbops.trace(
        with_gradients(case.function), nbops.Spec(result.shape, "float64"), *specs
    )
    with nbops.flags_guard({"prim_check_ops": True, "cinn_check_jit_instruction_shape": True}):
        decomposed = passes.decompose(program).verify()
        for sizes in ({"n": 3, "m": 4, "h": 5}, {"n": 4, "m": 5, "h": 6}):
            arrays = case.arrays(sizes=sizes)
            g, wanted = expected(case, arrays)
            assert_all_close(program(g, *arrays), wanted)
            assert_all_close(decomposed(g, *arrays), wanted)


@each_case
def test_each_input_alone_and_left_untouched(case):
    """A rule must not read what the tape keeps only for another input's gradient."""
    arrays = case.arrays()
    g, wanted = expected(case, arrays)
    for position in range(len(arrays)):
        inputs = [nbops.tensor(x, requires_grad=at == position) for at, x in enumerate(arrays)]
        case.function(*inputs).backward(g)
        assert_all_close([inputs[position].grad], [wanted[1 + position]])
        for tensor, array in zip(inputs, arrays, strict=True):
            np.testing.assert_array_equal(tensor.numpy(), array)


@each_case
def test_vmap_batches_the_value_and_the_gradients_with_any_input_shared(case):
    examples = [[x * scale for x in case.arrays()] for scale in (1, 0.97, 1.02)]
    g = expected(case, examples[0])[0]
    examples = [[g * (k + 1), *arrays] for k, arrays in enumerate(examples)]
    count = len(examples[0])
    for mapped in [range(count), *([position] for position in range(count))]:
        rows = [
            [(row if at in mapped else examples[0])[at] for at in range(count)] for row in examples
        ]
        results = [expected(case, arrays, g)[1] for g, *arrays in rows]
        axes = tuple(-1 if at in mapped else None for at in range(count))
        inputs = [
            np.stack(column, -1) if at in mapped else column[0]
            for at, column in enumerate(zip(*rows, strict=True))
        ]
        batched = nbops.vmap(with_gradients(case.function), axes)
        assert_all_close(batched(*inputs), map(np.stack, zip(*results, strict=True)))


@each_case
def test_vmap_is_differentiated_in_a_program_of_built_in_ops_for_any_batch(case):
    examples = [[x * scale for x in case.arrays()] for scale in (1, 0.97)]
    results = [expected(case, arrays) for arrays in examples]
    inputs = [
        np.stack(column) for column in ([g for g, _ in results], *zip(*examples, strict=True))
    ]
    specs = [nbops.Spec(("batch", *x.shape[1:]), x.dtype) for x in inputs]
    program = nbops.trace(with_gradients(nbops.vmap(case.function)), *specs)
    assert all(node.op.builtin for node in program.nodes)  # a loop would be an op of its own
    wanted = zip(*[parts for _, parts in results], strict=True)
    assert_all_close(program(*inputs), map(np.stack, wanted))


def test_every_primitive_has_a_batching_rule():
    np.linalg.det(nbops.tensor([[1.0]]))  # loads the last of them
    unbatched = {
        name
        for name, op in REGISTRY.items()
        if op.is_primitive and not (rule_for(op) or name.startswith("fused_") or op.gradient_of)
    }
    made_by_passes = {"batch_statistics", "cast_each"}
    assert unbatched - made_by_passes == {"arange"}  # which has no operand


def uses_kernels(case):
    products = ("matmul", "dot", "linear", "conv", "einsum", "tensordot", "inner", "linalg")
    return case.name.startswith(products)


@pytest.mark.parametrize("case", [c for c in CASES if not uses_kernels(c)], ids=lambda c: c.name)
def test_the_code_for_gpu_devices_gives_the_same(case):
    arrays = case.arrays()
    g, wanted = expected(case, arrays)
    found = with_gradients(case.function)(g, *[nbops.tensor(x, device="emulator") for x in arrays])
    assert {part.device for part in found} == {nbops.tensor(0, device="emulator").device}
    assert_all_close(found, wanted)


def test_the_catalogue_reaches_every_op():
    reached = set()
    for case in CASES:
        arrays = case.arrays()
        loss = lambda *x, f=case.function: (f(*x) ** 2).sum()  # noqa: E731
        twice = nbops.grad(lambda *x, loss=loss: (nbops.grad(loss, -1)(*x) ** 2).sum())
        reached.update(nbops.trace(case.function, *arrays).op_names())
        program = nbops.trace(twice, *arrays)
        reached.update(program.op_names(), passes.decompose(program).op_names())
    forward = {name for name, op in REGISTRY.items() if op.builtin and not op.gradient_of}
    of_resnets = {"batch_norm_scale", "batch_statistics", "running_statistics", "sgd_step"}
    of_resnets |= {"sgd_step_each", "unscale_each", "cast_each", "check_labels"}  # on GPUs alone
    unreached = {name for name in forward - reached - of_resnets if not name.startswith("fused_")}
    tested_on_their_own = {"barrier", "check_cutoff", "sum_to", "to_device"}
    assert unreached == tested_on_their_own
    assert all(getattr(ops, name).__doc__ for name in ops.__all__)
