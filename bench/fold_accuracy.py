"""Why batch norm's backward is not folded into a 1x1 convolution's weights

For `y = a W^T`, batch norm's backward is `dy = s * (g - average - (y - mean) * slope)`. Putting
`a W^T` for `y` gives the weight gradient from `g^T a` and `a^T a`, with no read of `y`, which is
four times the size of `a`. But then `y - mean` cancels after the long sum, not before it.

This is NumPy's model of both ways in float16, against float64. Nothing here ran on a GPU.

- Tensor cores truncate their float32 sums ([Fasi et al., 2021](https://doi.org/10.7717/peerj-cs.330)),
  here once for every 16 pixels. "Rounded" is the fold with sums that round to nearest instead.
- A block sums 12,160 pixels, as in ResNet-50's first stage at batch 256. The fold gets the benefit
  of the doubt: its centred form, and float64 for all but those sums.
- An error is the L2 distance from the true weight gradient, over that gradient's norm.
- Subtracting its mean from `a` in the loader should cure it, at the cost of a prologue. That is not
  built.
"""

from functools import partial

import numpy as np
import torch
from _common import run_page

from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.pages import Page
from nbops.benchmark.results import Row
from nbops.benchmark.suites.reference import relative_error

EPS = 1e-5
PIXELS_PER_BLOCK, PIXELS_PER_SUM = 12160, 16
LOSS_SCALE = 1024
MODEL = "timm/resnet50.a1_in1k"


def half(x):
    return x.astype(np.float16).astype(np.float64)


def truncated(x):
    return (x.view(np.int64) & -(1 << 29)).view(np.float64)


def rounded(x):
    return x.astype(np.float32).astype(np.float64)


def summed(left, right, narrow):
    """``left^T right``, as blocks of tensor cores form it."""
    total = 0
    for block in range(0, len(left), PIXELS_PER_BLOCK):
        sums = 0
        for first in range(block, min(block + PIXELS_PER_BLOCK, len(left)), PIXELS_PER_SUM):
            rows = slice(first, first + PIXELS_PER_SUM)
            sums = narrow(sums + left[rows].T @ right[rows])
        total += sums
    return total


def backward(y, g, gamma):
    """``s``, ``average``, ``slope`` and dy."""
    centred, variance = y - y.mean(0), y.var(0) + EPS
    s, average, slope = gamma / np.sqrt(variance), g.mean(0), (g * centred).mean(0) / variance
    return s[:, None], average[:, None], slope[:, None], s * (g - average - centred * slope)


def compare(a, weight, g, gamma):
    a, weight, g = half(a), half(weight), half(g)
    exact = backward(a @ weight.T, g, gamma)[-1].T @ a
    s, average, slope, dy = backward(half(a @ weight.T), g, gamma)

    def folded(narrow):
        total = a.sum(0)
        covariance = summed(a, a, narrow) - np.outer(total, total) / len(a)
        return s * (summed(g, a, narrow) - average * total - slope * (weight @ covariance))

    found = summed(half(dy), a, truncated), folded(truncated), folded(rounded)
    unfolded, fold, fold_rounded = (float(relative_error(half(x), exact)) for x in found)
    facts = {"unfolded": unfolded, "folded": fold, "folded, rounded": fold_rounded}
    return Row(facts=facts | {"folded / unfolded": fold / unfolded})


def synthetic(settings):
    """Random data: 64 to 256 channels, and a gradient that is partly along the output"""
    pixels = 256 if settings.quick else 4 * PIXELS_PER_BLOCK
    for mean in (0, 3, 10, 30, 100):
        yield Case(f"mean {mean} times the spread", partial(on_random_data, pixels, mean, 0))
    yield Case("a quarter of the channels dead", partial(on_random_data, pixels, 0, 16))


def on_random_data(pixels, mean, dead):
    rng = np.random.default_rng(0)
    a = np.maximum(rng.standard_normal((pixels, 64)) + mean, 0)
    a[:, :dead] = np.maximum(rng.standard_normal(dead), 0)
    weight, gamma = rng.standard_normal((256, 64)) / 8, rng.uniform(0.5, 1.5, 256)
    weight[: 4 * dead] = 0
    y = a @ weight.T
    g = rng.standard_normal(y.shape) + 0.01 * (y - y.mean(0))
    return compare(a, weight, g * (rng.random(y.shape) < 0.5) / 64, gamma)


def pretrained(settings):
    """The last convolution of each block in the first two stages of timm's resnet50.a1_in1k"""
    for name, operands in operands_in_training(settings.quick).items():
        yield Case(name, partial(compare, *operands))


def operands_in_training(quick):
    """A quick run downloads nothing: its weights are random."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from tests.nn import torch_resnet
    from tests.nn.test_resnet import nchw, photographs

    model, seen = torch_resnet.resnet50(), {}
    if not quick:
        model.load_state_dict(load_file(hf_hub_download(MODEL, "model.safetensors")))
    blocks = {n: m for n, m in model.named_modules() if n[:-1] in ("layer1.", "layer2.")}
    for block in blocks.values():
        block.conv3.register_forward_hook(lambda m, x, y: seen.update({m: x[0]}))
        block.bn3.register_forward_hook(lambda m, x, y: seen.update({m: y}) or y.clone())
    wide, size = photographs(424).astype(np.float32), 16 if quick else 224
    crops = [wide[:, y : y + size, x : x + size] for y in (0, 100, 200) for x in (0, 100, 200)]
    logits = model(nchw(np.concatenate(crops)))
    loss = LOSS_SCALE * torch.nn.functional.cross_entropy(logits, torch.tensor([698, 985] * 9))
    gradients = torch.autograd.grad(loss, [seen[block.bn3] for block in blocks.values()])

    def rows(x):
        return x.detach().movedim(1, -1).reshape(-1, x.shape[1]).double().numpy()

    return {
        name: (rows(seen[b.conv3]), rows(b.conv3.weight), rows(g), b.bn3.weight.detach().numpy())
        for (name, b), g in zip(blocks.items(), gradients, strict=True)
    }


def goals(*tables):
    worst = max(
        (row for rows in tables for row in rows), key=lambda r: r.facts["folded / unfolded"]
    )
    ratio = worst.facts["folded / unfolded"]
    yield f"the fold at most doubles the error: {ratio:.1f} times, for {worst.case}", ratio <= 2


PAGE = Page({"synthetic": synthetic, "pretrained": pretrained}, goals, Settings("cpu", timed=False))

if __name__ == "__main__":
    run_page(__file__)
