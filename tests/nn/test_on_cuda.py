"""Training steps on cuda, against PyTorch on the CPU."""

import numpy as np
import pytest
import torch

import nbops
from nbops import nn, ops, passes
from nbops.benchmark import main_loops
from nbops.benchmark.cases import Settings
from nbops.benchmark.suites import resnet50
from nbops.runtime import graphs
from tests.nn import torch_resnet
from tests.nn.test_resnet import error, fused, nchw, photographs, pretrained  # noqa: F401

LOSS_SCALE = 64


def gradients_of_pytorch(reference, images, labels, dtype):
    """The logits, and the gradients by name. float16 is by autocast."""
    reference.zero_grad()
    with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
        logits = reference(nchw(images).to(reference.fc.weight.dtype))
    (
        LOSS_SCALE * torch.nn.functional.cross_entropy(logits.double(), torch.tensor(labels))
    ).backward()
    return logits.detach().double(), {k: p.grad.clone() for k, p in reference.named_parameters()}


def check_a_float16_step(model, reference, images, labels, gpu):
    """Rounding flips ReLUs, so the yardstick is how far PyTorch's own float16 step strays."""
    rounded_logits, rounded = gradients_of_pytorch(reference, images, labels, torch.float16)
    logits, exact = gradients_of_pytorch(reference.double(), images, labels, torch.float64)

    parameters = model.to("cuda").parameters()
    before = {name: param.numpy() for name, param in parameters.items()}
    optimiser = nn.SGD(parameters, lr=0.01)
    with nbops.profile() as profile:
        found = fused(model)(nbops.tensor(images, device="cuda"))
        (LOSS_SCALE * ops.cross_entropy(found, labels)).backward()
    ours = {name: param.grad.numpy() for name, param in parameters.items()}
    optimiser.step()

    def joined(named):
        return np.concatenate([np.ravel(named[name]) for name in parameters])

    errors = [error(joined(each), joined(exact)) for each in (ours, rounded)]
    print(f"gradient error: {errors[0]:.3g}, and {errors[1]:.3g} in PyTorch's float16")
    assert error(found.numpy(), logits) < 2 * error(rounded_logits, logits)
    assert errors[0] < 2 * errors[1]
    for name, param in parameters.items():
        np.testing.assert_allclose(param.numpy(), before[name] - 0.01 * ours[name], 1e-5, 1e-7)
    assert {launch.device for launch in profile.launches} == {gpu.name}
    assert {"max_pool", "max_unpool", "batch_norm_dx"} <= {each.name for each in profile.launches}
    loops = main_loops.count(profile.launches)
    if gpu.spec.capability == 90:
        assert loops.keys() == {"wgmma", "TMA"}


def test_a_fused_float16_step(gpu, prefer_wgmma):
    prefer_wgmma(gpu)
    torch.manual_seed(0)
    reference = torch_resnet.ResNet((1,), 8, False, width=8)
    model = nn.ResNet((1,), 8, width=8).load_state_dict(reference.state_dict())
    images = np.random.default_rng(0).standard_normal((4, 16, 16, 3)).astype(np.float16)
    check_a_float16_step(model, reference, images, np.arange(4), gpu)


@pytest.mark.sweep
@pytest.mark.network
def test_a_fused_float16_step_with_pretrained_weights(pretrained, gpu, prefer_wgmma):  # noqa: F811
    prefer_wgmma(gpu)
    images = photographs(96).astype(np.float16)
    check_a_float16_step(*pretrained, images, np.array([698, 985]), gpu)


@pytest.mark.sweep
def test_a_compiled_step_is_one_graph_of_our_kernels(gpu, prefer_wgmma, monkeypatch):
    prefer_wgmma(gpu)
    settings = Settings("cuda")
    model = nn.ResNet((1,), 8, bottleneck=True, width=8, rng=0).to("cuda")
    images, labels = resnet50.make_batch(settings, (4, 16, 16, 3))
    trainer = resnet50.Trainer(model, "nbops", images, labels % 8)
    slow = resnet50.Trainer(model, "nbops", images, labels % 8)
    slow._step = nbops.to_static(slow._pure_step, [passes.fuse_resunit])
    replays, replay = [], graphs._Graph.replay
    monkeypatch.setattr(graphs._Graph, "replay", lambda *a: replays.append(a[0]) or replay(*a))
    for _ in range(3):  # run directly, captured, and replayed
        trainer.step()
        slow.step()
    assert len(replays) == 2
    assert replays[0] is replays[1]
    for name, param in trainer.params.items():
        moved = slow.params[name].numpy() - model.parameters()[name].detach().numpy()
        assert np.abs(param.numpy() - slow.params[name].numpy()).max() < 0.05 * np.abs(moved).max()
    with pytest.raises(IndexError, match="label 8 is out of bounds for 8 classes"):
        resnet50.Trainer(model, "nbops", images, labels * 0 + 8).step()
