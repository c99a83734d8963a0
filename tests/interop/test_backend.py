"""The backend on awkward graphs: it changes no value, fuses what it can, and says why not."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nbops
from nbops.interop.torch import explain
from tests.interop.models import randomised, step

pytestmark = pytest.mark.quick_on_cuda
# No emulated GPU can serve PyTorch, so only a machine with a real one runs these on cuda.
EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
C = 4


class Net(nn.Module):
    """Layers for a function to use."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b = nn.Conv2d(C, C, 3, padding=1), nn.Conv2d(C, C, 3, padding="same")
        self.c, self.d = nn.Conv2d(C, C, 1, bias=False), nn.Conv2d(C, C, 3, 1, 1, groups=C)
        self.m, self.n, self.o = nn.BatchNorm2d(C), nn.BatchNorm2d(C, 0.1, 0.7), nn.BatchNorm2d(C)
        self.bare = nn.BatchNorm2d(C, affine=False, track_running_stats=False)
        self.even = nn.Conv2d(C, C, 2, padding="same")

    def forward(self, x):
        return self.function(self, x)


def plain(net, x):
    return net.n(net.d(F.relu6(net.m(net.a(x)), inplace=True)))


def block(net, x):
    y = net.n(net.b(F.relu(net.m(net.a(x)))))
    y += x
    return net.c(y.relu_())


def dual(net, x):
    shortcut = net.o(net.c(x))
    shortcut += net.m(net.a(x))
    return net.b(F.hardtanh(shortcut, 0.0, 6.0))


def results_ignored(net, x):
    y = net.m(net.a(x))
    y.add_(x)
    torch.relu_(y)
    return net.b(y), y


def pre_activation(net, x):
    y = net.bare(x).relu()
    return net.b(net.n(net.a(y)).relu()) + net.c(y)


def shortcut_first(net, x):
    y = net.m(net.a(x)).relu()
    shortcut = F.avg_pool2d(y, 3, 1, 1)
    shortcut += net.n(net.b(y))
    return net.c(shortcut.relu())


def shared_layers(net, x):
    y = net.m(net.a(x)).tanh()
    return net.a(net.m(net.a(net.m(net.a(y)).relu())).relu())


def keywords(net, x):
    y = torch.batch_norm(x, net.m.weight, None, None, None, True, 0.1, 1e-3, False)
    y = torch.relu(input=torch.add(input=x, other=y))
    return F.conv2d(input=y, weight=net.a.weight * 2, stride=[2], dilation=(1, 2))


def viewed(net, x):
    y = net.n(net.b(net.m(net.a(x)).relu()))
    return F.dropout(y * 2), y.sigmoid().view(len(y), -1)


def written_through_a_view(net, x):
    y = net.b(net.m(net.a(x)).relu())
    rows = y.view(len(y), -1)
    y *= 2
    rows[:, 3] = 0
    return y, rows


def norm_written(net, x):
    y = net.m(net.a(x))
    y[:, 0] = 1
    return net.b(y.relu())


def shortcut_written(net, x):
    y = (net.bare(x.tanh()) + (shortcut := x * 2)).relu()
    shortcut.mul_(3)
    return net.b(y), shortcut


def summed_into_the_input(net, x):
    y = net.m(net.a(x * 2))
    x[:, :] += y
    return net.b(x.relu())


def summed_into_a_view(net, x):
    whole = torch.cat([x, x])
    half = whole[: len(x)]
    half += net.m(net.a(x))
    return net.b(half.relu()), whole


def relu6_written(net, x):
    y = F.relu6(net.m(net.a(x)))
    return net.b(F.dropout(y, inplace=True))


def without_gradients(net, x):
    y = net.m(net.a(x)).relu()
    with torch.no_grad():
        z = net.b(y)
    return y * z


def late_weight(net, x):
    y = net.m(net.a(x)).relu()
    return F.conv2d(y, net.c.weight * y.mean())


def conv_unused(net, x):
    y = F.relu6(net.m(net.a(x)) + x)
    net.b(net.n(net.c(y)).relu())
    return y


def own_weight(net, x):
    y = net.m(net.a(x)).relu()
    return F.conv2d(y, y)


def scaled_sum(net, x):
    return net.b(torch.add(net.m(net.a(x)), x, alpha=2).relu())


def broadcast(net, x):
    return net.b((net.m(net.a(x)) + x[:1]).relu())


def norm_reused(net, x):
    y = net.m(net.a(x))
    return net.b(y.relu()) + y


def frozen(net, x):
    return net.b(F.batch_norm(x, net.m.running_mean, net.m.running_var).relu())


def uneven(net, x):
    return net.even(net.m(net.a(x)).relu())


def pooled(net, x):
    return F.max_pool2d(F.relu6(net.m(net.a(x))), 2)


def rows(net, x):
    return F.batch_norm(x.flatten(1), None, None, training=True).relu()


# With how many fused backwards, and why the first batch norm that is left out is.
NETWORKS = [
    (plain, 1, "its result is returned"),
    (block, 2, None),
    (dual, 1, None),
    (results_ignored, 1, None),
    (pre_activation, 2, None),
    (shortcut_first, 2, None),
    (shared_layers, 2, "goes to tanh"),
    (keywords, 1, None),
    (viewed, 1, "used elsewhere"),
    (written_through_a_view, 1, None),
    (norm_written, 0, "used elsewhere"),
    (shortcut_written, 0, "its shortcut is changed in place"),
    (summed_into_the_input, 0, "goes to setitem"),
    (summed_into_a_view, 0, "its shortcut is changed in place"),
    (relu6_written, 0, "its ReLU's result is changed in place"),
    (without_gradients, 0, "no_grad"),
    (late_weight, 0, "weight is made after"),
    (conv_unused, 0, None),
    (own_weight, 0, "weight is made after"),
    (scaled_sum, 0, "add with options"),
    (broadcast, 0, "unlike operands"),
    (norm_reused, 0, "used elsewhere"),
    (frozen, 0, "inference mode"),
    (uneven, 0, "padding is uneven"),
    (pooled, 0, "goes to max_pool2d, not to a convolution"),
    (rows, 0, "not a batch of floating-point images"),
]


def twins(function, device="cpu", **options):
    plain = randomised(Net(function)).to(device)
    fused = copy.deepcopy(plain)
    return plain, fused, torch.compile(fused, backend="nbops", **{"fullgraph": True, **options})


def images(batch=3, height=6, device="cpu"):
    return torch.randn(batch, C, height, 5, dtype=torch.float64, device=device)


def compare(plain, fused, compiled, x):
    """Returns the number of fused backwards."""
    # A GPU's backward would otherwise run on a thread that the profile does not see.
    with nbops.profile() as profile, torch.autograd.set_multithreading_enabled(False):
        found = step(fused, compiled, x)
    torch.testing.assert_close(found, step(plain, plain, x), rtol=1e-8, atol=1e-10)
    return [launch.name for launch in profile.launches].count("fused_dconv_drelu_dbn")


@EACH_DEVICE
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("function, backwards, reason", NETWORKS)
def test_values_fusion_and_reasons(function, backwards, reason, device):
    plain, fused, compiled = twins(function, device)
    x = images(device=device)
    report = explain(compiled, x.clone())
    assert reason in report.unfused[0][1] if reason else not report.unfused
    assert compare(plain, fused, compiled, x) == backwards


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("function, backwards, reason", NETWORKS)
def test_the_same_channels_last_with_symbolic_sizes(function, backwards, reason):
    x = images().contiguous(memory_format=torch.channels_last)
    x = x.contiguous() if function in (viewed, written_through_a_view) else x
    assert compare(*twins(function, dynamic=True), x) == backwards


def test_the_report_names_layers_and_leaves_all_as_it_was():
    net = nn.Sequential(Net(plain), nn.Dropout()).double()
    before, x, state = copy.deepcopy(net.state_dict()), images(), torch.get_rng_state()
    report = explain(net, x)
    assert report.fused == [("0.m", "0.d")]
    assert report.unfused == [("0.n", "its result goes to dropout, not to a ReLU")]
    assert str(report).startswith("1 of 2 batch norms are fused, in 1 graph.")
    torch.testing.assert_close((net.state_dict(), torch.get_rng_state()), (before, state))
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        explain(plain, x)


def test_the_report_counts_what_dynamo_does_not_see():
    def hidden(net, x):
        return block(net, torch.compiler.disable(net.o.forward)(x))

    report = explain(Net(hidden).double(), images())
    assert (len(report.fused), report.unfused) == (2, [("o", "Dynamo left it out of every graph")])


def measured(net, x):
    y = net.m(net.a(x))
    batch = y.shape[0]
    return net.b(y.relu()).view(batch, -1)


def test_one_graph_serves_all_sizes():
    models = twins(measured, dynamic=True)
    assert compare(*models, images(3, 6)) == 1
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compare(*models, images(7, 9)) == 1


def test_gradients_have_the_formats_of_their_tensors():
    _, fused, compiled = twins(block)
    x = images().requires_grad_()
    gradients = torch.autograd.grad(compiled(x).sum(), [x, fused.a.weight, fused.b.weight])
    assert all(gradient.is_contiguous() for gradient in gradients)


def branching(net, x):
    y = net.m(net.a(x)).relu()
    return net.b(F.dropout(y, net.p) if net.p else y)


def test_guards_cover_branches_and_patched_layers():
    plain, fused, compiled = models = twins(branching)
    for p, backwards in ((0, 1), (0.5, 0)):
        plain.p = fused.p = p
        assert compare(*models, images()) == backwards
    for net in (plain, fused):
        net.p, net.b.forward = 0, torch.tanh
    assert compare(*models, images()) == 0
    assert compare(plain.eval(), fused.eval(), compiled, images()) == 0


def test_graph_breaks_and_a_cumulative_average():
    def stochastic(net, x):
        return block(net, x) if random.random() < 2 else x

    models = twins(stochastic, fullgraph=False)
    models[0].o.momentum = models[1].o.momentum = None
    assert compare(*models, images()) == 2
    models[0].n.momentum = models[1].n.momentum = None
    for _ in range(2):
        assert compare(*models, images()) >= 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_same_random_numbers(reentrant):
    def checkpointed(net, x):
        return checkpoint(lambda y: F.dropout(block(net, y)).tanh(), x, use_reentrant=reentrant)

    plain, fused, compiled = twins(checkpointed, fullgraph=False)
    assert compare(plain, fused, compiled, images()) == 2
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(x := images().requires_grad_().clone())
    assert sum(tensor.shape == x.shape for tensor in saved) == 1


@EACH_DEVICE
@pytest.mark.parametrize("function, backwards", [(plain, 1), (dual, 1), (pre_activation, 1)])
def test_autocast(function, backwards, device):
    exact, fused, compiled = twins(function, device)
    plain, x = copy.deepcopy(fused.float()), images(8, device=device)

    def outcome(net, run, x):
        with torch.autocast(device, torch.bfloat16):
            y = run(x)
        y.double().square().sum().backward()
        return y, net.a.weight.grad, net.n.running_var

    with nbops.profile() as profile, torch.autograd.set_multithreading_enabled(False):
        found = outcome(fused, compiled, x.float())
    assert [x.name for x in profile.launches].count("fused_dconv_drelu_dbn") == backwards
    peers = outcome(plain, plain, x.float()), outcome(exact, exact, x)
    for ours, theirs, wanted in zip(found, *peers, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm() + 1e-2 * wanted.norm()


def checkpointed_block(net, x):
    return checkpoint(block, net, x, use_reentrant=False)


@pytest.mark.sweep
@pytest.mark.parametrize("function", [block, plain, shortcut_first, written_through_a_view])
def test_the_rest_through_inductor(function):
    models = twins(function, options={"inductor": True})
    for batch in (3, 4):  # the second makes the batch symbolic
        assert compare(*models, images(batch)) >= 1


@pytest.mark.sweep
def test_checkpointing_through_inductor():
    plain, fused, compiled = twins(checkpointed_block, options={"inductor": True}, fullgraph=False)
    plain.function = block  # as a compiler updates the running statistics once
    assert compare(plain, fused, compiled, images()) == 2


@pytest.mark.parametrize("options", [{"mode": "max-autotune"}, {"options": {"inductr": True}}])
def test_unknown_options_are_refused(options):
    with pytest.raises(Exception, match="the nbops backend takes only"):
        twins(block, **options)[2](images())
