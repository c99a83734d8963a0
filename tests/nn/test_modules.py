"""Layers, pure calls, SGD and loss scaling."""

import numpy as np
import pytest
import torch

import nbops
from nbops import nn, ops, passes
from nbops.ir import TraceError

X = np.random.default_rng(0).standard_normal((3, 8, 8, 2))
LABELS = np.arange(3)


def small():
    return nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), padding=1, rng=0),
        nn.BatchNorm(4, eps=1e-3, momentum=0.3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 1, bias=False, rng=1),
        nn.AvgPool2d(2),
        nn.GlobalAvgPool2d(),
        nn.Linear(4, 3, rng=2),
    ).to(dtype="float64")


def arrays(named):
    return {name: tensor.numpy() for name, tensor in named.items()}


def assert_close(found, wanted):
    assert found.keys() == wanted.keys()
    for name in found:
        np.testing.assert_allclose(found[name], wanted[name], rtol=1e-9, atol=1e-12, err_msg=name)


def state_after_pytorchs_steps(model, rates):
    layers = torch.nn
    reference = layers.Sequential(
        layers.Conv2d(2, 4, (3, 2), padding=1),
        layers.BatchNorm2d(4, eps=1e-3, momentum=0.3),
        layers.ReLU(),
        layers.MaxPool2d(2),
        layers.Conv2d(4, 4, 1, bias=False),
        layers.AvgPool2d(2),
        layers.Sequential(layers.AdaptiveAvgPool2d(1), layers.Flatten()),
        layers.Linear(4, 3),
    ).double()
    reference.load_state_dict({k: torch.tensor(x) for k, x in arrays(model.state_dict()).items()})
    optimizer = torch.optim.SGD(reference.parameters(), 0, 0.9, weight_decay=0.01)
    for lr in rates:
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        logits = reference(torch.tensor(X).permute(0, 3, 1, 2))
        layers.functional.cross_entropy(logits, torch.tensor(LABELS)).backward()
        optimizer.step()
    return {k: x.numpy() for k, x in reference.state_dict().items() if "num_batches" not in k}


def fusing(function):
    return nbops.to_static(function, [passes.fuse_resunit])


@pytest.mark.parametrize("stage", [None, fusing])
@pytest.mark.parametrize("loss_scale", [None, nn.LossScale()])
def test_the_optimiser_follows_pytorch(stage, loss_scale):
    model, rates = small(), (0.1, 0.2, 0.05)
    wanted = state_after_pytorchs_steps(model, rates)
    network = nn.staged(model, stage) if stage else model
    optimizer = nn.SGD(model.parameters(), 0, 0.9, 0.01, loss_scale=loss_scale)
    for optimizer.lr in rates:
        optimizer.zero_grad()
        loss = ops.cross_entropy(network(X), LABELS)
        (optimizer.loss_scale.scaled(loss) if loss_scale else loss).backward()
        optimizer.step()
    assert_close(arrays(model.state_dict()), wanted)
    assert model[0].weight.numpy().transpose(0, 2, 3, 1).flags.c_contiguous


@pytest.mark.parametrize("stage", [lambda f: f, fusing])
def test_the_pure_step_follows_pytorch_and_leaves_the_model(stage):
    model, rates = small(), (0.1, 0.2, 0.05)
    before = arrays(model.state_dict())

    @stage
    def step(params, state, velocity, scale, lr):
        def loss(params):
            logits, new_state = nn.functional_call(model, params, state, X)
            return scale.scaled(ops.cross_entropy(logits, LABELS)), new_state

        grads, new_state = nbops.grad(loss, has_aux=True)(params)
        grads, finite = scale.unscaled(grads)
        options = {"momentum": 0.9, "weight_decay": 0.01, "where": finite}
        params, velocity = nn.sgd_update(params, grads, velocity, lr, **options)
        return params, new_state, velocity, scale.updated(finite)

    carried = *model.snapshot(), None, nn.LossScale(growth_interval=2)
    for lr in rates:
        carried = step(*carried, lr)
    assert_close(arrays(carried[0] | carried[1]), state_after_pytorchs_steps(model, rates))
    assert (carried[3].scale.item(), carried[3].good_steps.item()) == (2**17, 1)
    np.testing.assert_equal(arrays(model.state_dict()), before)


def test_loss_scaling_rescues_small_gradients_and_skips_overflows():
    def weight_after_a_step(loss_scale):
        model = nn.Linear(1, 1, bias=False).load_state_dict({"weight": np.zeros((1, 1))})
        optimizer = nn.SGD(model.parameters(), 1, 0.9, loss_scale=loss_scale)
        loss = model(np.ones((1, 1), np.float16)).astype("float32").sum() * 2.0**-30
        (loss_scale.scaled(loss) if loss_scale else loss).backward()
        optimizer.step()
        assert model.weight.dtype == np.float32
        return model.weight.item(), arrays(optimizer.state_dict())

    assert weight_after_a_step(None)[0] == 0
    assert weight_after_a_step(nn.LossScale())[0] == -(2.0**-30)
    weight, state = weight_after_a_step(nn.LossScale(np.float32(2**50)))
    assert (weight, state["velocity.weight"], state["loss_scale.scale"]) == (0, 0, 2**49)


@pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])
@pytest.mark.parametrize("decomposed", [False, True])
def test_a_step_with_a_nan_gradient_moves_nothing(device, decomposed):
    def step(params, grads, scale):
        grads, finite = scale.unscaled(grads)
        return nn.sgd_update(params, grads, params, 0.5, momentum=0.5, where=finite)

    def named(a, b):
        return {"a": nbops.tensor(a, device=device), "b": nbops.tensor(b, device=device)}

    static, scale = nbops.to_static(step), nn.LossScale(np.float32(4))
    with nbops.flags_guard({"prim_all": decomposed}):
        moved = static(named([2.0], [4.0]), named([4.0], [8.0]), scale)
        stayed = static(named([2.0], [4.0]), named([4.0], [np.nan]), scale)
    assert [x.item() for part in moved for x in part.values()] == [1, 2, 2, 4]
    assert [x.item() for part in stayed for x in part.values()] == [2, 4, 2, 4]


def test_running_statistics():
    norm = nn.BatchNorm(1)
    norm(np.array([[1.0], [5.0]], np.float32))
    assert norm.running_var.item() == pytest.approx(1.7)  # from the unbiased variance
    norm.load_state_dict(norm.state_dict() | {"running_mean": [1.0], "running_var": [4.0]})
    with pytest.raises(ValueError, match="more than 1 value"):
        norm(np.array([[7.0]]))
    assert norm.eval()(np.array([[7.0]])).item() == pytest.approx(2.999996)


def test_a_trace_notices_eval_and_refuses_to_lose_statistics():
    model = small()
    static = nbops.to_static(lambda *args: nn.functional_call(model, *args)[0])
    static(*model.snapshot(), X)
    np.testing.assert_allclose(static(*model.eval().snapshot(), X), model(X).numpy())
    with pytest.raises(TraceError, match=r"nn\.staged"):
        nbops.to_static(model.train())(X)


def test_shared_layers_are_one_set_of_parameters():
    layer = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(layer, layer)
    y, _ = nn.functional_call(model, {"0.weight": 3 * np.eye(2)}, {}, np.ones(2))
    assert y.tolist() == [9, 9]


def test_mistakes_are_named():
    model = small()
    params, state = model.snapshot()
    with pytest.raises(ValueError, match=r"state does not fit.*\n  missing: 1\.running_mean; 1"):
        nn.functional_call(model, params, {}, X)
    with pytest.raises(ValueError, match=r"grads does not fit params:\n  missing: 0\.weight"):
        nn.sgd_update(params, state, None, 0.1)
    with pytest.raises(ValueError, match="lr must be 0 or more"):
        nn.SGD(params, -1)
    with pytest.raises(TypeError, match="floating-point input, got uint8"):
        model(np.zeros((1, 8, 8, 2), np.uint8))
    with pytest.raises(ValueError, match="NHWC"):
        model(X.transpose(0, 3, 1, 2))
    with pytest.raises(TypeError, match="would not be trained"):
        model.extra = [nn.ReLU()]
