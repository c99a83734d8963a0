"""Swapped blocks against the blocks that they replace."""

import contextlib
import copy
import functools
import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

import nbops
from nbops.errors import NbopsWarning
from nbops.interop.torch import fuse_residual_blocks, library, unfuse_residual_blocks
from nbops.interop.torch.swap import FusedBlock
from tests.interop.models import TWINS
from tests.nn import torch_resnet

# No emulated GPU can serve PyTorch, so only a machine with a real one runs these on cuda.
EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
pytestmark = pytest.mark.quick_on_cuda


def models(bottleneck=True, depths=(3, 2), device="cpu"):
    torch.manual_seed(0)
    plain = torch_resnet.ResNet(depths, 5, bottleneck, width=4).double()
    for module in plain.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.weight), nn.init.normal_(module.bias)
    return plain.to(device), fuse_residual_blocks(copy.deepcopy(plain))


def step(model, run=None, batch=3):
    """Everything that a forward and a backward give or change."""
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(batch, 3, 21, 18, generator=generator).to(model.fc.weight)
    model.zero_grad()
    logits = (model if run is None else run)(images)
    nn.functional.cross_entropy(logits.double(), torch.arange(batch).to(images.device)).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return logits, gradients, model.state_dict()


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-8, atol=1e-10)


def launches(model):
    with nbops.profile() as profile:
        step(model)
    return Counter(launch.name for launch in profile.launches)


@EACH_DEVICE
@pytest.mark.parametrize("bottleneck", [False, True])
def test_training_and_inference_are_unchanged(bottleneck, device):
    plain, fused = models(bottleneck, device=device)
    assert list(fused.state_dict()) == list(plain.state_dict())
    for training in (True, True, False):
        assert_same(step(fused.train(training)), step(plain.train(training)))


def test_the_parameters_stay_the_same_objects_and_blocks_fuse_across_their_ends():
    plain, _ = models()
    before = list(map(id, plain.parameters()))
    assert fuse_residual_blocks(fuse_residual_blocks(plain)) is plain
    assert list(map(id, plain.parameters())) == before
    counts = launches(plain)
    assert counts["fused_scale_bias_relu_conv_bn"] == 5 * 3 + 2
    assert counts["fused_dconv_drelu_dbn"] == 5 * 2 + 3  # two inside each block, three between
    assert not launches(plain.eval())


def test_frozen_replaced_and_hooked_layers_keep_their_meaning():
    seen = []
    plain, fused = models()
    for model in (plain, fused):
        model.layer1[1].bn2.eval()
        model.layer1[0].conv1.weight.requires_grad_(False)
        model.layer1[2].relu = nn.Tanh()
        model.layer2[0].downsample.register_forward_hook(lambda module, x, y: y * 2 + y**2)
        model.layer2[1].register_forward_hook(lambda module, x, y: seen.append(y))
    assert_same(step(fused), step(plain))
    assert_same(*seen)


def test_swapping_calls_no_hook_and_the_result_can_be_copied(tmp_path):
    plain, _ = models()
    seen = []
    hook = plain.layer1[0].register_forward_hook(lambda module, x, y: seen.append(y))
    fuse_residual_blocks(plain)
    hook.remove()
    assert not seen
    torch.save(plain, tmp_path / "model.pt")
    for twin in (copy.deepcopy(plain), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert isinstance(twin.layer1[0], torch_resnet.Bottleneck)
        assert launches(twin) == launches(plain)


def test_a_model_that_an_earlier_release_saved_whole_still_trains_fused():
    """The file is ``torch.save`` of two swapped float64 BasicBlocks. Never write it again."""
    saved = torch.load(Path(__file__).parent / "data" / "swapped_whole.pt", weights_only=False)
    plain = nn.Sequential(torch_resnet.BasicBlock(2, 4, 2), torch_resnet.BasicBlock(4, 4, 1))
    plain.double().load_state_dict(saved.state_dict())
    x = torch.randn(2, 2, 5, 6).double()

    def outcome(model):
        y = model(x)
        return y, torch.autograd.grad(y.square().sum(), [*model.parameters()]), model.state_dict()

    with nbops.profile() as profile:
        assert_same(outcome(saved), outcome(plain))
    assert [launch.name for launch in profile.launches].count("fused_dconv_drelu_dbn") == 3


class Gated(torch_resnet.BasicBlock):
    def forward(self, x):
        return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))) * 0.5 + x)


class Dropping(torch_resnet.BasicBlock):
    def forward(self, x):
        return super().forward(x * 2 if self.training else x)


class Renamed(nn.Module):
    """As timm writes them, with an Identity for each option that is off."""

    def __init__(self):
        super().__init__()
        self.a, self.b = torch_resnet.conv(4, 4, 3), nn.Conv2d(4, 4, 3, 1, 2, 2, bias=False)
        self.m, self.n = nn.BatchNorm2d(4, 1e-3, 0.3), nn.BatchNorm2d(4)
        self.off = nn.Identity()

    def forward(self, x):
        return torch.add(x, self.n(self.b(self.off(self.m(self.a(x))).relu()))).relu()


def test_blocks_are_known_by_what_they_do():
    grouped = torch_resnet.BasicBlock(4, 4, 1)
    grouped.conv2 = nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False)
    for other in (Gated(4, 4, 1), Dropping(4, 4, 1), grouped, nn.Linear(2, 2)):
        with pytest.raises(ValueError, match="no residual block"):
            fuse_residual_blocks(other)
    plain = Renamed().double()
    fused = fuse_residual_blocks(copy.deepcopy(plain))
    assert isinstance(fused, FusedBlock)
    x = torch.randn(2, 4, 5, 6).double()
    assert_same((fused(x), fused.state_dict()), (plain(x), plain.state_dict()))


@EACH_DEVICE
def test_the_kernels_follow_pytorchs_current_stream(device):
    plain, fused = models(depths=(1,), device=device)
    wanted, library_of = step(plain), torch.get_device_module(device)
    library_of.synchronize()
    with library_of.stream(library_of.Stream()):
        assert_same(step(fused), wanted)


@EACH_DEVICE
def test_autocast_keeps_float32_weights(device):
    plain, fused = models(depths=(2,), device=device)
    wanted = step(plain)[0]
    with torch.autocast(device, torch.bfloat16):
        logits, gradients, _ = step(fused.float())
    assert logits.dtype == torch.bfloat16
    assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}
    assert (logits - wanted).norm() < 5e-2 * wanted.norm()


def test_a_second_derivative_is_refused():
    _, fused = models(depths=(1,))
    x = torch.randn(2, 3, 16, 16).double().requires_grad_()
    (gradient,) = torch.autograd.grad(fused(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"autograd formula|once_differentiable"):
        gradient.square().sum().backward()


@EACH_DEVICE
def test_the_kernels_read_torchs_memory(monkeypatch, device):
    kernel, addresses = nbops.kernels.fused_scale_bias_relu_conv_bn, []

    def spy(x, weight, *others, **options):
        addresses.append((x.data_ptr(), weight.data_ptr()))
        return kernel(x, weight, *others, **options)

    monkeypatch.setattr(nbops.kernels, "fused_scale_bias_relu_conv_bn", spy)
    block = fuse_residual_blocks(torch_resnet.BasicBlock(4, 4, 1).to(device))
    block.to(memory_format=torch.channels_last)
    x = torch.randn(2, 4, 5, 6, device=device).contiguous(memory_format=torch.channels_last)
    block(x)
    assert addresses[0] == (x.data_ptr(), block.conv1.weight.data_ptr())


@EACH_DEVICE
@pytest.mark.parametrize("count", [1, 4, 5, 8])
def test_the_ops_pass_torchs_own_checks(count, device):
    def leaf(*shape):
        return torch.randn(*shape, device=device).requires_grad_()

    rand = functools.partial(torch.rand, device=device)
    branches = [t for _ in "12" for t in (leaf(2, 5, 4, 3), rand(5, 3), leaf(3), leaf(3))]
    vectors = [rand(6) for _ in range(3)]
    operands = branches[:count], leaf(6, 3, 3, 3), *vectors, [2, 1, 1, 1, 1, 1], 1e-5, 0.1
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(
        torch.ops.nbops.fused_scale_bias_relu_conv_bn, operands, test_utils=checks
    )
    grouped = branches[:count], leaf(6, 1, 3, 3), operands[5], 3, "relu6", count != 5, count > 4
    torch.library.opcheck(library.conv2d, grouped, test_utils=checks)
    if count > 1:
        torch.library.opcheck(library.add_relu, operands[:1], test_utils=checks)


def test_the_ops_as_users_call_them():
    plain = torch_resnet.BasicBlock(4, 4, 1).double()
    block, x = copy.deepcopy(plain), torch.randn(2, 4, 5, 6).double()
    branches = [x.permute(0, 2, 3, 1)]
    for conv, norm in ((block.conv1, block.bn1), (block.conv2, block.bn2)):
        vectors = norm.weight, norm.running_mean, norm.running_var
        y, statistics, _ = torch.ops.nbops.fused_scale_bias_relu_conv_bn(
            branches, conv.weight, *vectors, [1] * 6, norm.eps, norm.momentum
        )
        branches = [y, statistics, norm.weight, norm.bias]
    y = torch.ops.nbops.fused_scale_bias_add_relu([*branches, x.permute(0, 2, 3, 1)])
    found, wanted = (
        (out, torch.autograd.grad(out.square().sum(), [*model.parameters()]))
        for model, out in ((block, y.permute(0, 3, 1, 2)), (plain, plain(x)))
    )
    assert_same(found, wanted)
    assert_same(statistics[3:], torch.stack([plain.bn2.running_mean, plain.bn2.running_var]))


def test_an_optimiser_carries_on_across_the_swap():
    plain, _ = models()
    fused = copy.deepcopy(plain)
    for model in (plain, fused):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for turn in range(2):
            step(fuse_residual_blocks(model) if turn and model is fused else model)
            optimizer.step()
    assert_same(fused.state_dict(), plain.state_dict())


def test_what_needs_contiguous_parameters_still_works():
    plain, fused = models()
    assert safetensors.torch.save(fused.state_dict()) == safetensors.torch.save(plain.state_dict())
    for model in (plain, fused):
        prune.l1_unstructured(model.layer1[0].conv2, "weight", 0.5)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=1)
        optimizer.step(lambda model=model: step(model)[0].sum())
    assert_same(fused.state_dict(), plain.state_dict())


@pytest.mark.parametrize("bottleneck", [False, True])
@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("images", [torch.contiguous_format, torch.channels_last])
def test_results_have_the_strides_that_pytorch_gives(bottleneck, weights, images):
    stage = models(bottleneck)[0].layer2
    for plain in (stage, stage[0], Renamed()):
        plain.float().to(memory_format=weights)
        channels = next(plain.parameters()).shape[1]
        x = torch.randn(2, channels, 5, 6).contiguous(memory_format=images)
        assert fuse_residual_blocks(copy.deepcopy(plain))(x).stride() == plain(x).stride()


class Stochastic(torch_resnet.BasicBlock):
    def forward(self, x):
        return x if random.random() < 0.5 else super().forward(x)


class Recording(torch_resnet.BasicBlock):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


class Optional(torch_resnet.BasicBlock):
    scaled = False

    def forward(self, x):
        return super().forward(x * 2 if self.scaled else x)


def test_python_branches_and_effects_run_as_written():
    plain = nn.Sequential(*(kind(4, 4, 1) for kind in (Stochastic, Recording, Optional))).double()
    state, x = random.getstate(), torch.randn(2, 4, 5, 6).double()
    with pytest.warns(NbopsWarning, match='0, 1 will run as written.*backend="nbops"'):
        fused = fuse_residual_blocks(copy.deepcopy(plain))
    assert random.getstate() == state
    for seed in range(6):
        plain[2].scaled = fused[2].scaled = seed > 3
        with nbops.profile() as profile:
            found, wanted = ((random.seed(seed), m(x), m[1].last) for m in (fused, plain))
        assert_same(found, wanted)
        assert bool(profile.launches) == (seed <= 3)
    with pytest.warns(NbopsWarning, match="Stochastic will run as written"):
        fuse_residual_blocks(plain[0])


def test_a_patched_forward_and_a_global_hook_run(monkeypatch):
    plain, fused = models()
    for model in (plain, fused):
        model.layer1[1].bn2.forward, model.layer2[1].forward = torch.neg, torch.sin
    assert_same(step(fused), step(plain))
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: y * 1.1):
        assert_same(step(fused), step(plain))
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.abs())
    assert_same(step(fused), step(plain))


@pytest.mark.filterwarnings("ignore:.*will run as written")
@pytest.mark.parametrize("name, blocks", [("ResNet-18", 5), ("resnet50d", 2), ("ResNetModel", 0)])
def test_other_libraries_blocks_are_known(name, blocks):
    with contextlib.suppress(ValueError):
        fuse_residual_blocks(model := TWINS[name]())
    assert sum(isinstance(module, FusedBlock) for module in model.modules()) == blocks


def test_the_swap_can_be_undone():
    plain, fused = models()
    assert unfuse_residual_blocks(fused) is fused
    for ours, theirs in zip(fused.modules(), plain.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
    assert not launches(fused)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)]
)
@EACH_DEVICE
def test_torch_compile_takes_the_whole_model_as_one_graph(backend, device):
    plain, fused = models(bottleneck=False, depths=(2, 1), device=device)
    compiled = torch.compile(fused, backend=backend, fullgraph=True)
    for batch in (3, 4):  # the second makes the batch symbolic
        # A GPU's backward would otherwise run on a thread that the profile does not see.
        with nbops.profile() as profile, torch.autograd.set_multithreading_enabled(False):
            assert_same(step(fused, compiled, batch), step(plain, batch=batch))
        assert "fused_dconv_drelu_dbn" in {launch.name for launch in profile.launches}
    assert_same(step(fused.eval(), compiled), step(plain.eval()))


def test_two_processes_under_distributed_data_parallel(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.interop.ddp_worker"]
    options = {"cwd": Path(__file__).parents[2], "env": environment, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([*command, rank, tmp_path / "meet"], **options) for rank in "01"]
    try:
        sums = [worker.communicate(timeout=150)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert float(sums[0]) == float(sums[1])
