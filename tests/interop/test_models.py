"""The backend on the models that people train, against the untouched models."""

import copy

import pytest
import torch

import nbops
from nbops.interop.torch import explain
from tests.interop.models import MODELS, TWINS, randomised, step


def chains_in(model, images):
    """Count the ReLUs between batch norms and a convolution in autograd's graph, as it is."""
    convs, seen, waiting = [], set(), [copy.deepcopy(model)(images).grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (before for before, _ in node.next_functions)
            convs += [node] * node.name().startswith("Convolution")

    def before(node, *names):
        return [x for x, _ in node.next_functions if x and x.name().startswith(names)]

    relus = {relu for conv in convs for relu in before(conv, "Relu", "Hardtanh")}
    norms = [
        [norm for x in (relu, *before(relu, "Add")) for norm in before(x, "NativeBatchNorm")]
        for relu in relus
    ]
    return sum(map(bool, norms)), sum(map(len, norms))


def check(make, size, channels_last):
    plain, images = randomised(make()), torch.randn(3, 3, size, size + 3).double()
    if channels_last:
        plain, images = (x.to(memory_format=torch.channels_last) for x in (plain, images))
    fused = copy.deepcopy(plain)
    torch.manual_seed(0)
    chains, norms = chains_in(plain, images)
    with nbops.profile() as profile:
        found = step(fused, torch.compile(fused, backend="nbops", fullgraph=True), images)
    wanted = step(plain, plain, images)
    largest = max(gradient.abs().max() for gradient in wanted["gradients"].values())
    gradients = found.pop("gradients"), wanted.pop("gradients")
    torch.testing.assert_close(*gradients, rtol=1e-8, atol=1e-10 * max(largest.item(), 1))
    torch.testing.assert_close(found, wanted, rtol=1e-8, atol=1e-10)
    assert [launch.name for launch in profile.launches].count("fused_dconv_drelu_dbn") == chains > 3
    return fused, images, norms


@pytest.mark.parametrize("name", TWINS)
def test_small_twins(name):
    check(TWINS[name], 37, channels_last=list(TWINS).index(name) % 2)


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_whole_models(name):
    model, images, norms = check(MODELS[name], 97, channels_last=False)
    assert len(explain(model, images).fused) == norms
