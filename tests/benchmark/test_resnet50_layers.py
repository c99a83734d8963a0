import math
from collections import Counter

from nbops.benchmark.resnet50_layers import distinct_layers, layers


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
