"""Autodiff beside PyTorch and HIPS autograd

The cost of an op is forward plus backward, on 8x8 arrays, with PyTorch on one thread: its fastest
setting for arrays this small. Scaling is per forward op of a gradient.
"""

import gc
import math
import os
import subprocess
import sys
import tracemalloc
from functools import partial
from itertools import pairwise

import autograd
import autograd.numpy as anp
import numpy as np
import torch
from _common import run_page

import nbops
from nbops import ops, passes
from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.pages import Page
from nbops.benchmark.results import OURS, Row

FIRST_GRADIENT = {
    OURS: "import numpy as np, nbops\nnbops.grad(lambda x: np.sum(x * np.tanh(x)))(np.ones(8))",
    "PyTorch": "import torch\n"
    "x = torch.ones(8, dtype=torch.float64, requires_grad=True)\n"
    "(x * torch.tanh(x)).sum().backward()",
    "autograd": "import autograd, autograd.numpy as np\n"
    "autograd.grad(lambda x: np.sum(x * np.tanh(x)))(np.ones(8))",
}
# One step of a chain, written once for all three libraries, and the number of ops in it.
STEPS = {
    "elementwise": (lambda lib, x, w: lib.tanh(x * w + 0.5) - lib.sin(x) / 3, 6),
    "dense layer": (lambda lib, x, w: lib.tanh(x @ w + x), 3),
    "reduction": (lambda lib, x, w: lib.exp(-x) / lib.sum(w * w, 0), 5),
    "layout": (lambda lib, x, w: x.T.reshape(2, 32).reshape(8, 8) * w[0], 5),
}
STAGES = ("tape", "trace and verify", "decompose", "run")
LINEAR = 1.5  # the most that the cost of an op may grow by, in a program ten times as long


def start_up(settings):
    """A new process, to its first gradient"""
    calls = {
        name: [partial(subprocess.run, [sys.executable, "-c", code], check=True)]
        for name, code in FIRST_GRADIENT.items()
    }
    yield Case("import and gradient", lambda: Row(timings=settings.measure(calls, 7)))


def cost_per_op(settings):
    """The gradient of a chain of ops"""
    length = 20 if settings.quick else 100

    def run(step, count):
        torch.set_num_threads(1)
        functions = gradient_functions(step, length)
        np.testing.assert_allclose(functions[OURS]()[1], functions["PyTorch"]()[1], rtol=1e-6)
        timings = settings.measure({name: [each] for name, each in functions.items()}, 41)
        facts = {f"{name} µs/op": 1e6 * t.seconds / (length * count) for name, t in timings.items()}
        return Row(timings=timings, facts=facts)

    return [Case(name, partial(run, *step)) for name, step in STEPS.items()]


def gradient_functions(step, length):
    rng = np.random.default_rng(0)
    x, w = rng.uniform(0.5, 1, (8, 8)), rng.uniform(0.5, 1, (8, 8))

    def chain(lib):
        def loss(x, w):
            for _ in range(length):
                x = step(lib, x, w)
            return lib.sum(x)

        return loss

    def with_torch():
        inputs = [torch.from_numpy(array).requires_grad_() for array in (x, w)]
        return torch.autograd.grad(chain(torch)(*inputs), inputs)

    return {
        OURS: lambda: nbops.grad(chain(ops), (0, 1))(x, w),
        "PyTorch": with_torch,
        "autograd": lambda: autograd.grad(chain(anp), (0, 1))(x, w),
    }


def per_example_gradients(settings):
    """Compiled per-example gradients of a float32 network, on all cores"""

    def loss(tanh, cross_entropy, layers, x, label):
        for weight, bias in layers[:-1]:
            x = tanh(x @ weight + bias)
        return cross_entropy(x @ layers[-1][0] + layers[-1][1], label)

    def run(widths, batch):
        torch.set_num_threads(os.cpu_count())
        draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        layers = [(draw(shape) / shape[0] ** 0.5, draw(shape[1])) for shape in pairwise(widths)]
        args = layers, draw((batch, widths[0])), np.arange(batch) % widths[-1]
        one = nbops.grad(partial(loss, np.tanh, ops.cross_entropy))
        ours = nbops.compile(nbops.vmap(one, (None, 0, 0)))
        one = torch.func.grad(partial(loss, torch.tanh, torch.nn.functional.cross_entropy))
        theirs = torch.func.vmap(one, (None, 0, 0))
        tensors = torch.utils._pytree.tree_map(torch.from_numpy, args)
        calls = {OURS: [partial(ours, *args)], "PyTorch": [partial(theirs, *tensors)]}
        np.testing.assert_allclose(ours(*args)[0][0], theirs(*tensors)[0][0], atol=1e-5)
        return Row(
            timings=settings.measure(calls, 41), facts={"ops": len(ours.program(*args).nodes)}
        )

    sizes = [((32, 64, 64, 10), 8), ((32, 64, 64, 10), 64), ((32, 64, 64, 10), 512)]
    for widths, batch in sizes[: 1 if settings.quick else 3]:
        yield Case(f"{'-'.join(map(str, widths))}, batch {batch}", partial(run, widths, batch))


def scaling(settings):
    """Time and peak memory per op, as a program grows tenfold"""
    sizes = (12, 120) if settings.quick else (10_000, 100_000)

    def run(stage):
        times, peaks = {}, {}
        for size in sizes:
            work = stage_of_gradient(stage, size)
            times[f"µs at {size:,}"] = (
                1e6 * settings.measure({OURS: [work]}, 3)[OURS].seconds / size
            )
            peaks[f"bytes at {size:,}"] = peak_bytes(work) / size
        return Row(facts=with_growth("time", times) | with_growth("memory", peaks))

    return [Case(stage, partial(run, stage)) for stage in STAGES]


def stage_of_gradient(stage, op_count):
    """One stage's work on a chain of that many forward ops."""
    x = np.linspace(-1, 1, 8)

    def loss(x):
        for _ in range(op_count // 4):
            x = ops.silu(ops.tanh(x) * 0.5) + x
        return x.sum()

    if stage == "tape":
        return lambda: nbops.grad(loss)(x)
    if stage == "trace and verify":
        return lambda: nbops.trace(nbops.grad(loss), x)
    program = nbops.trace(nbops.grad(loss), x)
    return partial(passes.decompose, program) if stage == "decompose" else partial(program, x)


def with_growth(what, costs):
    short, long = costs.values()
    return costs | {f"{what} growth": long / short}


def peak_bytes(function):
    gc.collect()
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def goals(start_up, chains, per_example, stages):
    share = 1 / start_up[0].speedup("PyTorch")
    yield f"start-up in under a quarter of PyTorch's time: {share:.2f}", share < 0.25
    for peer, most in (("PyTorch", 1.5), ("autograd", 1)):
        worst = max(1 / row.speedup(peer) for row in chains)
        yield f"an op costs at most {most}x {peer}'s: at worst {worst:.2f}x", worst <= most
    least = min(row.speedup("PyTorch") for row in per_example)
    yield f"per-example gradients as fast as torch.func's: at least {least:.2f}x", least >= 1
    sizes = sorted({row.facts["ops"] for row in per_example})
    yield f"their program does not grow with the batch: {sizes} ops", len(sizes) == 1
    for what in ("time", "memory"):
        growth = max(row.facts[f"{what} growth"] for row in stages)
        figure = f"{growth:.2f}x at worst (n^{1 + math.log10(growth):.2f})"
        yield f"{what} is linear: the cost of an op grows {figure}", growth <= LINEAR


PAGE = Page(
    {
        "first gradient": start_up,
        "op cost": cost_per_op,
        "per-example": per_example_gradients,
        "op scaling": scaling,
    },
    goals,
    Settings("cpu", dtype_name="float64"),
)

if __name__ == "__main__":
    run_page(__file__)
