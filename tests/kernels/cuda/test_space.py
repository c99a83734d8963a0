"""Every config that the search can pick is right on the emulator, at ragged sizes."""

import random
from dataclasses import replace

import numpy as np
import pytest

from nbops import kernels
from nbops.dtypes import FLOATS
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.host import space
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.search import cost, gpu_trials
from nbops.kernels.search.gpu_trials import products_of
from nbops.kernels.search.requests import LAYOUTS, PRECISIONS, ConvRequest, GemmRequest, dtype_of
from nbops.kernels.search.scratch import Scratch
from nbops.runtime.devices import get_device
from nbops.runtime.devices.gpu_specs import TARGETS, target_spec

FAMILIES = {
    "mma": [("sm_80", "float16"), ("sm_80", "int8"), ("sm_90", "tf32"), ("sm_90", "bfloat16")],
    "wgmma": [("sm_90", "float16"), ("sm_90", "int8"), ("sm_90", "bfloat16")],
    "fma": [
        *(("sm_80", "float32"), ("sm_90", "float64")),
        *(("sm_75", "float16"), ("sm_75", "int8"), ("sm_75", "bfloat16")),
    ],
}


def product_of(target, *request):
    return products_of(GemmRequest(*request), target_spec(target))["gemm"]


def all_cases():
    """Each config with each precision of its loop. Each lap takes every config about once."""
    draw = random.Random(0)
    for loop, families in FAMILIES.items():
        for turn, (target, precision) in enumerate(families):
            spec, product = target_spec(target), product_of(target, 8192, 8192, 4096, precision)
            configs = [c for c in space.candidates(product, spec) if c.loop == loop]
            for position, config in enumerate(configs):
                if space.rejection(product, config, spec):
                    continue
                config = replace(config, split_k=draw.choice((1, 3)), band=draw.choice((1, 2, 8)))
                layout, lap = (
                    draw.choice(LAYOUTS),
                    (turn + position + position // 4) % len(families),
                )
                name = f"lap{lap}-{target}-{precision}-{layout}-{config}".replace(" ", "")
                yield pytest.param(target, precision, layout, config, id=name)


def sample(cases):
    """One case of each loop with each precision."""
    shuffled = random.Random(1).sample(cases, len(cases))
    return list({(c.values[3].loop, c.values[1]): c for c in shuffled}.values())


CASES = list(all_cases())


def check_config(target, precision, layout, config):
    """Small integers, so that the sums are exact in every precision."""
    tile_m, tile_n, tile_k = config.tile
    m, n, k = 2 * tile_m + 5, tile_n + 13, tile_k * (config.stages + 1) + 7
    rng, dtype = np.random.default_rng(0), dtype_of(precision)
    a, b = rng.integers(-4, 5, (m, k)), rng.integers(-4, 5, (k, n))
    stored = [
        x.astype(dtype, order="C" if letter == "n" else "F")
        for x, letter in zip((a, b), layout, strict=True)
    ]
    found = kernels.gemm(
        *stored, tf32=precision == "tf32", config=config, device=f"emulator:{target}"
    )
    np.testing.assert_array_equal(found, (a @ b).astype(found.dtype))


@pytest.mark.parametrize(("target", "precision", "layout", "config"), sample(CASES))
def test_a_sample_of_the_space_is_right(target, precision, layout, config):
    check_config(target, precision, layout, config)


@pytest.mark.sweep
@pytest.mark.parametrize(("target", "precision", "layout", "config"), CASES)
def test_the_whole_space_is_right(target, precision, layout, config):
    check_config(target, precision, layout, config)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (TileConfig((96, 64, 32)), "powers of two"),
        (TileConfig((64, 64, 32), stages=1), "stages at least 2"),
        (TileConfig((256, 256, 32), (4, 2)), "registers"),
        (TileConfig((256, 128, 64), (4, 2), stages=5), "shared memory"),
        (TileConfig((64, 64, 8)), "bytes deep"),
        (TileConfig((128, 128, 64), (8, 1), loop="wgmma"), "on sm_80"),
        (TileConfig((64, 64, 32), split_k=128), "2**31"),
    ],
)
def test_an_illegal_config_is_rejected_with_its_reason(config, reason):
    product = product_of("sm_80", 4096, 4096, 4096, "float16")
    assert reason in cost.why_not(product, config, target_spec("sm_80"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_model_has_a_legal_choice_at_any_size(target, precision):
    for sizes in [(1, 1, 1), (1, 4096, 14336), (100_000, 8, 24), (3000, 3000, 3000)]:
        config = kernels.gemm_config(*sizes, precision, target=target)
        product = product_of(target, *sizes, precision)
        assert config.source == "model"
        assert space.rejection(product, config, target_spec(target)) is None


@pytest.mark.parametrize("target", ["a100", "rtx4090", "h100", "h200"])
def test_the_model_suits_the_shape(target):
    def choice(m, n, k):
        return kernels.gemm_config(m, n, k, "float16", target=target)

    large = choice(8192, 8192, 8192)
    assert min(large.tile[:2]) >= 128
    assert large.split_k == 1
    assert (large.loop == "wgmma") == (target_spec(target).capability == 90)
    assert choice(4, 4096, 4096).tile[0] <= 32
    assert choice(64, 64, 100_000).split_k > 16
    assert choice(800_000, 64, 256).split_k == 1


def test_the_model_charges_for_a_tile_order_that_wastes_l2():
    product = product_of("a100", 16384, 16384, 8192, "float16")
    banded = cost.best_by_model(product, target_spec("a100"))
    configs = [banded, replace(banded, band=1)]
    in_bands, in_rows = cost.modelled_seconds(product, configs, target_spec("a100"))
    assert in_rows > 1.02 * in_bands


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", FLOATS)
def test_the_hungriest_fusion_has_a_legal_choice_in_any_type(target, precision):
    geometry = ConvGeometry(8, 7, 7, 512, 512, 3, 3, padding=((1, 1), (1, 1)))
    request = ConvRequest("fused_backward", geometry, precision, ("bn2", "grad_add", "pending"))
    assert products_of(request, target_spec(target)).keys() == {"conv2d_dgrad", "conv2d_wgrad"}


FUSED_REQUESTS = [
    ConvRequest("conv_bn", ConvGeometry(3, 14, 13, 328, 264, 1, 1), "float16", ("prologue", "x2")),
    ConvRequest(
        "fused_backward",
        ConvGeometry(3, 14, 13, 264, 192, 3, 3, padding=((1, 1), (1, 1))),
        "float16",
        ("grad_add",),
    ),
    ConvRequest("fused_backward", ConvGeometry(3, 14, 13, 264, 200, 1, 1), "float16", ("pending",)),
    ConvRequest("conv2d_wgrad", ConvGeometry(3, 19, 17, 128, 264, 3, 3, stride=(2, 2)), "float16"),
]


@pytest.mark.sweep
@pytest.mark.parametrize("request_", FUSED_REQUESTS, ids=str)
@pytest.mark.parametrize("shape", space._SHAPES["wgmma"], ids=str)
def test_each_of_hoppers_tiles_is_right_in_a_convolution(request_, shape):
    """Clusters alternate, and each block takes several tiles."""
    device = get_device("emulator:sm_90")
    spec, cluster = replace(device.spec, sms=4), 1 + space._SHAPES["wgmma"].index(shape) % 2
    config = TileConfig((*shape[0], 64), shape[1], 3, loop="wgmma", cluster=cluster)
    products = products_of(request_, spec)
    forced = {name: config for name, p in products.items() if not cost.why_not(p, config, spec)}
    plan, result = gpu_trials.plan_of(request_, spec, forced)
    gpu_trials.verify(plan, result, Scratch(request_, device, sampled=False), device)
