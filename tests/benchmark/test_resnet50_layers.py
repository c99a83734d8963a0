import math
from collections import Counter

from nbops.benchmark.resnet50_layers import distinct_layers, layers
from nbops.kernels.search.gpu_trials import plan_of
from nbops.runtime.devices.gpu_specs import target_spec


def test_the_totals_are_those_of_torchvision():
    network = layers(batch=1)
    weights = sum(math.prod(layer.geometry.weight_shape) for layer in network)
    batch_norms = sum(2 * layer.geometry.k for layer in network)
    classifier = 2048 * 1000
    assert len({layer.name for layer in network}) == 53
    assert weights + batch_norms + classifier + 1000 == 25_557_032
    multiplies = sum(layer.geometry.flops // 2 for layer in network) + classifier
    assert round(multiplies / 1e9, 3) == 4.089


def test_each_convolution_has_the_mode_of_what_feeds_it():
    modes = {layer.name: layer.mode_label for layer in layers(batch=1)}
    expected = {"plain": 32, "shortcut+add": 11, "dual+add": 4, "not fused": 6}
    assert Counter(modes.values()) == expected
    assert [modes[f"layer{name}.conv1"] for name in ("1.0", "1.1", "1.2", "2.0")] == [
        "not fused",
        "dual+add",
        "shortcut+add",
        "shortcut+add",
    ]


def test_distinct_layers_account_for_all():
    distinct = distinct_layers(batch=3)
    assert distinct.total() == 53
    assert len({layer.geometry for layer in distinct}) == 23
    assert {layer.geometry.n for layer in distinct} == {3}


def test_a_shrunk_request_has_the_launches_and_loaders_of_the_real_one():
    def tiled(plan):
        steps = [step for step in plan.steps if step.product]
        sides = [(step.name, side) for step in steps for side in (step.kernel.a, step.kernel.b)]
        return [(name, type(side), type(side.prologue)) for name, side in sides]

    spec = target_spec("h100")
    for layer in distinct_layers(256):
        for request in layer.gpu_step_requests("float16"):
            real, _ = plan_of(request, spec)
            configs = {step.product.name: step.config for step in real.steps if step.product}
            small, _ = plan_of(request.shrunk((128, 128, 64), 3), spec, configs)
            assert tiled(small) == tiled(real), request
