"""The pipeline, symbolic sizes, execution and differentiation of compiled functions."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbops
from nbops import Spec, ops
from nbops.compiler.execution import cpu_kernels, gpu_runner
from nbops.ir import REGISTRY
from nbops.runtime.cpu import cpu_jit
from tests.compiler.programs import assert_close, check, on

DEVICES = pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])
rng = np.random.default_rng(0)


def kernels_loaded():
    return len(cpu_kernels._loaded) + gpu_runner._code.cache_info().currsize


@DEVICES
def test_one_compile_serves_every_batch_size(device):
    traces = []

    def loss(x, w):
        traces.append(x.shape)
        return (ops.softmax(x * w) ** 2).sum() / (x.shape[0] + 1)

    function = nbops.value_and_grad(loss, 1)
    compiled = nbops.compile(function, [Spec(("batch", 8), "float32")])
    loaded = set()
    for batch in (0, 1, 5, 1100):
        x, w = on(device, *(rng.standard_normal(s).astype("float32") for s in ((batch, 8), 8)))
        check(function, x, w, compiled=compiled)
        loaded.add(kernels_loaded())
    assert len(loaded) == 1
    assert sum(type(shape[0]) is not int for shape in traces) == 1


@DEVICES
def test_a_symbolic_size_of_one_broadcasts_with_the_right_gradient(device):
    compiled = nbops.compile(ops.multiply, [Spec(("n",), "float64")])
    for n, expected in ((3, [1, 2, 4]), (1, [7])):
        x, y = (nbops.tensor(v, "float64", device, True) for v in ([2] * n, [1, 2, 4]))
        compiled(x, y).backward(np.ones(3))
        assert x.grad.numpy().tolist() == expected
        assert y.grad.numpy().tolist() == [2, 2, 2]


def test_a_broken_constraint_names_the_argument_and_the_dimension():
    compiled = nbops.compile(ops.add, [Spec(("n", 2), "float64")] * 2)
    with pytest.raises(ValueError, match="dimension 0 of argument 1 should be n, got 4"):
        compiled(np.ones((3, 2)), np.ones((4, 2)))


@pytest.mark.parametrize("checked", [False, True])
def test_a_wrong_shape_rule_never_reaches_native_code(monkeypatch, checked):
    monkeypatch.setattr(REGISTRY["cumsum"], "on_cpu", lambda x, **attrs: x[:2])
    with (
        nbops.flags_guard({"cinn_check_jit_instruction_shape": checked}),
        pytest.raises(ValueError, match="cumsum returned" if checked else "an op returned"),
    ):
        nbops.compile(lambda x: ops.cumsum(x) * 2)(np.ones(5))


def test_the_shape_check_passes_a_sound_program():
    with nbops.flags_guard({"cinn_check_jit_instruction_shape": True}):
        check(
            lambda x: ops.pad(x.T.reshape(2, 6) * 2, 1) @ np.ones((8, 2)), *on("cpu", np.eye(4, 3))
        )


def test_every_stage_can_be_printed_and_run():
    def function(x):
        return ops.gelu(x.T.T) + ops.gelu(x) * ops.exp(np.float64(0))

    x = rng.standard_normal((3, 4))
    stages = nbops.compile(function).stages(x)
    *programs, memory, code = stages.values()
    assert list(stages)[:5] == ["trace", "fuse resunit", "decompose", "simplify", "group"]
    for program in programs:
        assert_close(program.verify()(x), function(x).numpy())
    assert stages["group"].op_names() == ["fused"] and "fused(" in memory
    assert "erf(" in code and code.count("def ") == 1


def test_blacklisted_ops_stay_whole():
    function = nbops.grad(lambda x, w: ops.tanh(ops.gelu(x @ w)).sum())
    arrays = on("cpu", np.ones((2, 3)), np.ones((3, 4)))
    lists = {"prim_forward_blacklist": "gelu", "prim_backward_blacklist": "tanh_grad"}
    with nbops.flags_guard(lists):
        assert {"gelu", "tanh_grad"} <= set(nbops.compile(function).program(*arrays).op_names())
        check(function, *arrays)


def test_a_users_names_never_enter_the_source():
    text = "import os"
    cube = nbops.define_op("hostile_cube", lambda x: x**3, decomposition=lambda x: x * x * x)

    def function(named):
        return ops.softmax(cube(named[text])) / named[text].shape[0]

    function.__name__ = text
    compiled = nbops.compile(function, [{text: Spec((text, 3), "float64")}])
    source = compiled.source({text: np.ones((2, 3))})
    assert source.count("def ") == 1 and text not in source and "hostile" not in source
    np.testing.assert_allclose(compiled({text: np.ones((2, 3))}).numpy(), 1 / 6)


def test_buffers_are_reused_but_inputs_and_results_are_never_overwritten():
    def function(x, w):
        for _ in range(6):
            x = ops.tanh(x @ w)
        return x

    compiled, w = nbops.compile(function), rng.standard_normal((16, 16))
    inputs = [rng.standard_normal((600, 16)) for _ in range(3)]
    copies = [x.copy() for x in inputs]
    views = [compiled(x, w).numpy()[5:] for x in inputs]
    for x, copy, view in zip(inputs, copies, views, strict=True):
        np.testing.assert_array_equal(x, copy)
        assert_close(view, function(x, w).numpy()[5:])
    plan = compiled.stages(inputs[0], w)["plan memory"]
    assert plan.count("in buffer") == 5 and "buffer 0.2" not in plan
    address = views.pop(0).ctypes.data - 5 * 16 * 8
    assert address in [y.numpy().ctypes.data for y in [compiled(copy, w) for copy in copies]]


def test_a_result_that_is_an_argument_is_a_copy():
    x = np.ones((2, 2))
    same, view = nbops.compile(lambda x: (x * 1, x.T))(x)
    x[:] = 5
    assert (same.numpy() == 1).all() and (view.numpy() == 1).all()


def test_arguments_of_any_strides():
    def function(x):
        return ops.exp(x), x.reshape(-1) + 1, x.sum(0)

    base, compiled = rng.standard_normal((12, 10)), nbops.compile(function)
    for x in (base[::-2, 1::2], base[:5, :6].T, np.broadcast_to(base[0, :5], (6, 5))):
        for actual, expected in zip(compiled(x), function(nbops.tensor(x)), strict=True):
            assert_close(actual, expected)


@pytest.mark.sweep
def test_another_process_helps_to_compile_many_new_kernels(monkeypatch, tmp_path):
    def function(x):
        return [ops.tanh(x[:size] * size + 0.125) for size in range(2, 42)]

    compiled, compile_here = [], cpu_jit._compile
    monkeypatch.setattr(cpu_jit, "_compile", lambda *x: compiled.append(x) or compile_here(*x))
    x = rng.standard_normal(50)
    with nbops.flags_guard({"num_threads": 2, "cache_dir": tmp_path}):
        found = nbops.compile(function)(x)
    for size, y in enumerate(found, 2):
        np.testing.assert_allclose(y.numpy(), np.tanh(x[:size] * size + 0.125), rtol=1e-13)
    assert 0 < len(compiled) < len(list(tmp_path.glob("cpu/*.json")))


def test_results_are_the_same_on_any_number_of_threads_and_from_several_callers():
    gradient = nbops.grad(lambda w, x: ops.softmax(ops.tanh(x @ w)).max(1).sum())
    compiled = nbops.compile(gradient)
    w, x = rng.standard_normal((16, 16)), rng.standard_normal((20_000, 16))
    with nbops.flags_guard({"num_threads": 1}):
        alone = compiled(w, x).numpy()
    assert_close(alone, gradient(w, x))
    with nbops.flags_guard({"num_threads": 3}), ThreadPoolExecutor(3) as callers:
        for result in callers.map(lambda _: compiled(w, x), range(9)):
            np.testing.assert_array_equal(result.numpy(), alone)


@DEVICES
def test_compiled_functions_differentiate_twice(device):
    def function(x, scale):
        return (ops.gelu(x) * ops.softmax(x)).sum() * scale

    def curvature(f):
        return nbops.grad(lambda x: (nbops.grad(f)(x, 0.5) ** 2).sum())

    (x,) = on(device, rng.standard_normal((2, 5)))
    assert_close(curvature(nbops.compile(function))(x), curvature(function)(x))


def test_a_warm_process_does_not_import_numba():
    script = (
        "import sys, numpy, nbops\n"
        "y = nbops.compile(nbops.ops.softmax)(numpy.zeros((2, 4)))\n"
        "print(y.numpy()[0, 0], 'numba' in sys.modules)"
    )
    nbops.compile(ops.softmax)(np.zeros((2, 4)))
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert output.stdout.split() == ["0.25", "False"]
