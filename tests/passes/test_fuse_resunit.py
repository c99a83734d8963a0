"""The pass changes no value, fuses what it should, and says why it leaves the rest."""

import cProfile
import pstats
from collections import Counter

import numpy as np
import pytest

import nbops
from nbops import nn, ops, passes
from nbops.benchmark.resnet50_layers import layers
from nbops.benchmark.suites.resnet50 import saved_bytes
from nbops.passes.resunit_fusion import backward as backward_rewrites

CONV_BN, ADD_RELU = "fused_scale_bias_relu_conv_bn", "fused_scale_bias_add_relu"
BACKWARD = "fused_dconv_drelu_dbn"
C = 4


@pytest.fixture(params=["as on cpu", "as on a GPU"])
def either_way(request, monkeypatch):
    """The cpu's kernels take pending and subsampled gradients too, and check them in float64."""
    if request.param == "as on a GPU":
        monkeypatch.setattr(backward_rewrites, "saves_traffic", lambda device: True)


def operands(batch=3):
    rng = np.random.default_rng(0)
    shapes = {name: (C, C, size, size) for name, size in zip("abcde", (3, 1, 3, 1, 1), strict=True)}
    shapes |= {name + part: (C,) for name in "abcde" for part in ("_gamma", "_beta")}
    params = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    return params, rng.standard_normal((batch, 7, 6, C))


def conv(p, name, x, stride=1):
    return ops.conv2d(x, p[name], stride, p[name].shape[2] // 2)


def norm(p, name, x, **options):
    return ops.batch_norm(x, p[name + "_gamma"], p[name + "_beta"], **options)


def layer(p, name, x, stride=1):
    return norm(p, name, conv(p, name, x, stride))


def frozen(p, name, x):
    return norm(p, name, x, mean=np.linspace(-1, 1, C), var=np.linspace(0.5, 2, C))


def plain(p, x):
    return layer(p, "c", ops.relu(layer(p, "b", ops.relu(layer(p, "b", x)))), 2)


def shortcut(p, x):
    return conv(p, "c", ops.relu(layer(p, "b", x) + x))


def shortcut_first(p, x):
    return conv(p, "c", ops.relu(x + layer(p, "a", x)))


def dual(p, x):
    return conv(p, "c", ops.relu(layer(p, "b", x) + layer(p, "d", x)))


def dual_and_add(p, x):
    y = ops.relu(layer(p, "a", x) + layer(p, "b", x))
    return ops.relu(layer(p, "d", y, 2) + layer(p, "c", y, 2))


def two_blocks(p, x):
    y = ops.relu(layer(p, "b", x) + x)
    z = ops.relu(layer(p, "a", y, 2))
    return conv(p, "c", ops.relu(layer(p, "e", z) + layer(p, "d", y, 2)))


def plain_and_adds(p, x):
    y = ops.relu(layer(p, "a", x))
    return conv(p, "b", y) * y + conv(p, "c", y) + ops.tanh(y)


def inverted(p, x):
    """MobileNet's: a depthwise layer between ReLU6s. The scale takes many values past 6."""
    p = p | {name: 4 * p[name] for name in ("a_gamma", "b_gamma", "c_gamma")}
    y = ops.relu6(layer(p, "b", x))
    y = ops.relu6(norm(p, "a", ops.conv2d(y, p["a"][:, :1], padding=1, groups=x.shape[3])))
    return conv(p, "e", ops.relu6(layer(p, "c", y) + x))


def pooled_relu6(p, x):
    return conv(
        p, "b", ops.max_pool2d(ops.relu6(layer(p | {"a_gamma": 4 * p["a_gamma"]}, "a", x)), 2)
    )


def pre_activation(p, x):
    return conv(p, "a", ops.relu(norm(p, "a", x * 2)))


def conv_result_reused(p, x):
    y = conv(p, "b", x)
    gamma = ops.mean(y, (0, 1, 2))
    return conv(p, "c", ops.relu(ops.batch_norm(y, gamma, p["b_beta"]))) + y


def own_input_as_residual(p, x):
    y = conv(p, "b", x)
    return conv(p, "c", ops.relu(norm(p, "b", y) + y))


def activation_returned(p, x):
    y = ops.relu(layer(p, "a", x))
    return layer(p, "b", y), y


def norm_returned(p, x):
    y = layer(p, "a", x)
    return conv(p, "b", ops.relu(y)), y


def norm_reused(p, x):
    y = layer(p, "a", x)
    return conv(p, "b", ops.relu(y)) + y


def doubled(p, x):
    y = layer(p, "a", x)
    return conv(p, "b", ops.relu(y + y))


def sum_reused(p, x):
    y = layer(p, "a", x) + x
    return conv(p, "b", ops.relu(y)) * y


def broadcast(p, x):
    return conv(p, "b", ops.relu(layer(p, "a", x) + p["e_beta"]))


def statistics_used(p, x):
    y, mean, var = norm(p, "a", conv(p, "a", x), return_stats=True)
    return layer(p, "b", ops.relu(y)) + mean * var


def frozen_weight(p, x):
    return ops.conv2d(ops.relu(layer(p, "a", x)), ops.stop_gradient(p["b"]))


def frozen_norm(p, x):
    return conv(p, "c", ops.relu(frozen(p, "a", conv(p, "a", x)) + layer(p, "b", x)))


def pooled(p, x):
    return ops.max_pool2d(ops.relu(layer(p, "a", x)), 3, 2, 1)


def pooled_block(p, x):
    y = ops.max_pool2d(ops.relu(layer(p, "a", x)), 3, 2, 1)
    return ops.relu(layer(p, "c", ops.relu(layer(p, "b", y))) + layer(p, "d", y))


def pooled_twice(p, x):
    y = ops.relu(layer(p, "a", x))
    return ops.max_pool2d(y, 2), ops.max_pool2d(y, 3, 2, 1)


def scaled_by_its_input(p, x):
    y = ops.relu(layer(p, "a", x) + x)
    z = ops.batch_norm(conv(p, "b", y), ops.mean(y, (0, 1, 2)), p["b_beta"])
    return conv(p, "c", ops.relu(z))


def other_activation(p, x):
    return conv(p, "b", ops.tanh(layer(p, "a", x)))


# Each network, how many fused backwards it gets, and a reason that must be reported.
NETWORKS = [
    (plain, 2, "its result is returned"),
    (shortcut, 1, None),
    (shortcut_first, 1, None),
    (dual, 1, None),
    (dual_and_add, 1, "does not come from a convolution"),
    (two_blocks, 3, None),
    (plain_and_adds, 1, None),
    (pre_activation, 1, None),
    (conv_result_reused, 1, None),
    (own_input_as_residual, 1, None),
    (activation_returned, 1, "is returned"),
    (norm_returned, 0, "its result is returned"),
    (norm_reused, 0, "its result is used elsewhere"),
    (doubled, 0, "its result is used elsewhere"),
    (sum_reused, 0, "the sum after it is used elsewhere"),
    (broadcast, 0, "broadcasts"),
    (statistics_used, 0, "gradients of their own"),
    (frozen_weight, 0, "needs no gradient"),
    (frozen_norm, 0, "inference mode"),
    (pooled, 0, "does not come from a convolution"),
    (pooled_block, 1, "does not come from a convolution"),
    (pooled_twice, 0, "does not come from a convolution"),
    (scaled_by_its_input, 2, None),
    (other_activation, 0, "goes to tanh"),
    (inverted, 3, None),
    (pooled_relu6, 0, "does not come from a convolution"),
]
each_network = pytest.mark.parametrize("network", [entry[0] for entry in NETWORKS])


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def loss_of(results):
    return sum(ops.sum(ops.sin(result)) for result in as_tuple(results))


def training(network):
    def with_results(p, x):
        results = network(p, x)
        return loss_of(results), results

    return nbops.grad(with_results, (0, 1), has_aux=True)


def assert_same(found, wanted):
    pairs = zip(leaves(found), leaves(wanted), strict=True)
    for a, b in pairs:
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9 * max(np.abs(b).max(), 1))


def leaves(nest):
    if isinstance(nest, dict | tuple | list):
        parts = nest.values() if isinstance(nest, dict) else nest
        return [leaf for part in parts for leaf in leaves(part)]
    return [nest.detach().numpy() if isinstance(nest, nbops.Tensor) else np.asarray(nest)]


@pytest.mark.parametrize(("network", "backwards", "reason"), NETWORKS)
def test_a_traced_step_keeps_its_values_at_every_batch_size(network, backwards, reason, either_way):
    params, x = operands()
    program = nbops.trace(training(network), params, nbops.Spec(("n", *x.shape[1:]), "float64"))
    skipped = []
    fused = passes.fuse_resunit(program, report=skipped.append)
    assert fused.op_names().count(BACKWARD) == backwards
    assert all(program.op_names()[entry.index] == entry.name for entry in skipped)
    assert any(reason in str(entry) for entry in skipped) if reason else not skipped
    with nbops.flags_guard({"cinn_check_jit_instruction_shape": True}):
        for batch in (1, 3):
            arguments = operands(batch)
            wanted = training(network)(*arguments)
            assert_same(fused(*arguments), wanted)
            assert_same(passes.decompose(passes.fuse_resunit(fused))(*arguments), wanted)


@pytest.mark.parametrize(
    "network",
    [
        pytest.param(network, marks=[pytest.mark.sweep] * (network is not pooled_block))
        for network, *_ in NETWORKS
    ],
)
@pytest.mark.parametrize("channels", [C, 3])  # whole chunks, and not
def test_a_step_keeps_its_values_on_the_gpu_kernels(network, channels, share_kernels, monkeypatch):
    monkeypatch.setitem(globals(), "C", channels)
    params, x = arguments = operands()
    sent = {name: nbops.tensor(array, device="emulator") for name, array in params.items()}
    spec = nbops.Spec(("n", *x.shape[1:]), "float64", device="emulator")
    fused = passes.fuse_resunit(nbops.trace(training(network), sent, spec))
    with nbops.flags_guard({"cinn_check_jit_instruction_shape": True}):
        found = fused(sent, nbops.tensor(x, device="emulator"))
    assert_same(found, training(network)(*arguments))


@each_network
@pytest.mark.parametrize("wanted", ["", "gamma", "beta"])
def test_backward_through_a_static_function(network, wanted, either_way):
    def gradients(function):
        arrays, x = operands()
        p = {
            name: nbops.tensor(array, requires_grad=len(name) == 1 or name.endswith(wanted))
            for name, array in arrays.items()
        }
        results = function(p, x)
        loss_of(results).backward()
        return results, [np.zeros(t.shape) if t.grad is None else t.grad for t in p.values()]

    assert_same(gradients(nbops.to_static(network, [passes.fuse_resunit])), gradients(network))


@pytest.mark.parametrize("network", [plain, shortcut, dual_and_add, pooled])
def test_second_derivatives(network, either_way):
    def second(first):
        return nbops.grad(lambda p, x: loss_of(tuple(first(p, x).values())), (0, 1))

    def first_of(function):
        return nbops.grad(lambda p, x: loss_of(function(p, x)))

    def static(function):
        return nbops.to_static(function, [passes.fuse_resunit])

    arguments, first = operands(), first_of(network)
    wanted = second(first)(*arguments)
    assert_same(second(first_of(static(network)))(*arguments), wanted)
    assert_same(second(static(first))(*arguments), wanted)
    assert_same(static(second(first))(*arguments), wanted)
    assert_same(second(passes.fuse_resunit(nbops.trace(first, *arguments)))(*arguments), wanted)


def test_a_gradient_that_needs_the_weight_gradient_is_left_alone():
    @nbops.custom_vjp
    def tap(y, w):
        return y * 1, w * 1

    tap.defvjp(lambda g, results, y, w: (g[0] * g[1].sum(), g[1]))

    def network(p, x):
        y = ops.relu(layer(p, "a", x))
        tapped, weight = tap(y, p["b"])
        return ops.conv2d(y, weight) + tapped

    arguments, skipped = operands(), []
    program = nbops.trace(training(network), *arguments)
    assert_same(
        passes.fuse_resunit(program, report=skipped.append)(*arguments), program(*arguments)
    )
    assert [entry.reason for entry in skipped] == ["its gradient depends on a weight gradient"]


def test_inference_folds_every_batch_norm():
    def network(p, x):
        y = ops.relu(frozen(p, "a", conv(p, "a", x)))
        y = ops.relu(frozen(p, "b", conv(p, "b", y)))
        y = ops.relu(frozen(p, "c", conv(p, "c", y)) + x)
        return frozen(p, "e", conv(p, "e", frozen(p, "d", conv(p, "d", y, 2))))

    arguments = operands()
    fused = passes.fuse_resunit(nbops.trace(network, *arguments))
    assert Counter(fused.op_names()) == {
        "batch_norm_scale": 5,
        "fused_conv_scale_bias": 4,
        "conv2d": 1,
        ADD_RELU: 1,
    }
    assert_same(fused(*arguments), network(*arguments))


@pytest.mark.parametrize("activation", [ops.relu, ops.relu6, ops.tanh])
def test_inference_with_groups(activation):
    def network(p, x):
        return activation(frozen(p, "a", ops.conv2d(9 * x, p["b"][:, :2], groups=2)))

    fused = passes.fuse_resunit(nbops.trace(network, *operands()))
    assert "batch_norm" not in fused.op_names()
    assert_same(fused(*operands()), network(*operands()))


def test_a_large_constant_channel_is_normalised_to_beta():
    def network(x, one):
        y = ops.relu(ops.batch_norm(ops.conv2d(x, one), np.ones(1, "f"), np.ones(1, "f")))
        return ops.conv2d(y, one)

    x, one = np.full((7, 1, 1, 1), 3000001, "f"), np.ones((1, 1, 1, 1), "f")
    np.testing.assert_array_equal(nbops.to_static(network, [passes.fuse_resunit])(x, one), 1)


def test_only_programs_are_taken():
    with pytest.raises(TypeError, match="takes a program"):
        passes.fuse_resunit(plain)


def test_the_work_is_linear_in_the_program():
    def calls(depth):
        def network(p, x):
            for _ in range(depth):
                x = ops.relu(layer(p, "b", ops.relu(layer(p, "a", x))) + x)
            return x

        program = nbops.trace(training(network), *operands())
        with cProfile.Profile() as profile:
            passes.fuse_resunit(program)
        return pstats.Stats(profile).total_calls

    assert calls(400) < 8.4 * calls(50)


@pytest.fixture(scope="module")
def resnet50():
    return nn.resnet50(rng=0)


def resnet_program(model, device, dtype):
    """ResNet-50's forward and backward, fused, and the names of its parameters."""

    def gradients(params, state, images):
        return nbops.grad(lambda p: nn.functional_call(model, p, state, images)[0].sum())(params)

    def specs(tensors, dtype):
        return {name: nbops.Spec(t.shape, dtype, device=device) for name, t in tensors.items()}

    params, images = (
        specs(model.parameters(), dtype),
        nbops.Spec((256, 224, 224, 3), dtype, device=device),
    )
    program = nbops.trace(gradients, params, specs(model.buffers(), "float32"), images)
    return passes.fuse_resunit(program), list(params)


def test_resnet50_is_fused_wherever_a_relu_feeds_a_convolution(resnet50):
    staged = nn.staged(resnet50, lambda f: nbops.to_static(f, [passes.fuse_resunit]))
    images = nbops.Spec((16, 224, 224, 3), "float32")
    forward = Counter(staged.program(images).op_names())
    assert (forward[CONV_BN], forward[ADD_RELU]) == (53, 1 + 16)
    assert not forward.keys() & {"batch_norm", "relu", "conv2d", "running_statistics"}
    backward = Counter(staged.program(images, backward=True).op_names())
    assert backward[BACKWARD] == sum(layer.mode is not None for layer in layers(1))
    assert backward["batch_norm_grad"] == backward["relu_grad"] == 2  # the stem's and the last


def test_fused_resnet50_saves_fewer_bytes(resnet50):
    images = nbops.Spec((16, 224, 224, 3), "float32")
    assert saved_bytes(resnet50, "nbops", images) < 0.86 * saved_bytes(resnet50, "unfused", images)


def test_on_a_gpu_all_of_resnet50_is_fused(resnet50):
    program, names = resnet_program(resnet50, "emulator:sm_90", "float16")
    counts = Counter(program.op_names())
    assert not counts.keys() & {"batch_norm", "batch_norm_grad", "relu", "relu_grad", "conv2d"}
    assert not counts.keys() & {"max_pool2d", "max_pool2d_grad"}
    assert (counts[CONV_BN], counts[ADD_RELU], counts[BACKWARD]) == (53, 1, 48)

    producers = program.producers()
    made_by = {name: producers[dw] for name, dw in zip(names, program.outputs, strict=True)}
    for layer in layers(256):
        attrs = made_by[f"{layer.name}.weight"].attrs
        given = set(attrs.get("operands", ()))
        assert ("grad_masked" in given) == (layer.geometry.r == 1)
        assert ("mask" in given) == (layer.mode in ("shortcut", "dual"))
        assert "residual" not in given
        if layer.mode:
            step = 2 if layer.name.endswith(".0.conv1") else 1
            assert attrs.get("grad_add_stride", (1, 1)) == (step, step)
