"""Start-up, the cost of an op, and scaling: the tape beside PyTorch and HIPS autograd."""

import gc
import math
import statistics
import subprocess
import sys
import time
import tracemalloc

import autograd
import autograd.numpy as anp
import numpy as np
import torch
from _report import Report, parser

import nbops
from nbops import ops, passes

FIRST_GRADIENT = {
    "nbops": "import numpy as np, nbops\nnbops.grad(lambda x: np.sum(x * np.tanh(x)))(np.ones(8))",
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
LINEAR = 1.5  # the most that the cost of an op may grow by, in a program ten times as long


def seconds(function):
    gc.collect()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def alternating(functions, rounds):
    """Median seconds of each, taking turns so that all meet the same conditions."""
    for function in functions.values():
        function()
    times = [[seconds(function) for function in functions.values()] for _ in range(rounds)]
    return dict(zip(functions, map(statistics.median, zip(*times, strict=True)), strict=True))


def start_up(report, rounds):
    def process(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True)

    times = alternating({name: process(code) for name, code in FIRST_GRADIENT.items()}, rounds)
    rows = [[name, each, each / times["PyTorch"]] for name, each in times.items()]
    report.table("A new process, to its first gradient", rows, ["", "seconds", "of PyTorch's"])
    ratio = times["nbops"] / times["PyTorch"]
    report.target(f"under a quarter of PyTorch's time: {ratio:.2f}", ratio < 0.25)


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
        "nbops": lambda: nbops.grad(chain(ops), (0, 1))(x, w),
        "PyTorch": with_torch,
        "autograd": lambda: autograd.grad(chain(anp), (0, 1))(x, w),
    }


def cost_per_op(report, length, rounds):
    rows = []
    for name, (step, count) in STEPS.items():
        functions = gradient_functions(step, length)
        np.testing.assert_allclose(functions["nbops"]()[1], functions["PyTorch"]()[1], rtol=1e-6)
        times = alternating(functions, rounds).values()
        ours, by_torch, by_autograd = (1e6 * each / (length * count) for each in times)
        rows.append([name, ours, by_torch, by_autograd, ours / by_torch, ours / by_autograd])
    report.table(
        "Microseconds an op, forward plus backward, on 8x8 float64 arrays",
        rows,
        ["chain", "nbops", "PyTorch", "autograd", "of PyTorch's", "of autograd's"],
    )
    of_torch, of_autograd = (max(row[column] for row in rows) for column in (4, 5))
    report.target(f"within 1.5x of PyTorch's cost: at worst {of_torch:.2f}x", of_torch <= 1.5)
    report.target(f"no higher than autograd's: at worst {of_autograd:.2f}x", of_autograd <= 1)


def stages(op_count):
    """Each stage's work on a chain of that many forward ops."""
    x = np.linspace(-1, 1, 8)

    def loss(x):
        for _ in range(op_count // 4):
            x = ops.silu(ops.tanh(x) * 0.5) + x
        return x.sum()

    program = nbops.trace(nbops.grad(loss), x)
    return {
        "tape": lambda: nbops.grad(loss)(x),
        "trace and verify": lambda: nbops.trace(nbops.grad(loss), x),
        "decompose": lambda: passes.decompose(program),
        "run": lambda: program(x),
    }


def peak_bytes(function):
    gc.collect()
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def scaling(report, sizes, rounds):
    measured = []
    for size in sizes:
        work = stages(size)
        times = alternating(work, rounds)
        measured.append(
            {name: (times[name] / size, peak_bytes(work[name]) / size) for name in work}
        )
        del work
    rows = []
    for name, (short_time, short_bytes) in measured[0].items():
        long_time, long_bytes = measured[1][name]
        times = 1e6 * short_time, 1e6 * long_time, long_time / short_time
        rows.append([name, *times, short_bytes, long_bytes, long_bytes / short_bytes])
    headers = [f"{unit} at {size:,}" for unit in ("us", "bytes") for size in sizes]
    report.table(
        "Time and peak memory for each forward op of a gradient",
        rows,
        ["stage", *headers[:2], "growth", *headers[2:], "growth"],
        floatfmt=".4g",
    )
    for what, column in (("time", 3), ("memory", 6)):
        growth = max(row[column] for row in rows)
        exponent = 1 + math.log(growth, sizes[1] / sizes[0])
        claim = (
            f"{what} is linear: the cost of an op grows {growth:.2f}x at worst (n^{exponent:.2f})"
        )
        report.target(claim, growth <= LINEAR)


def main():
    quick = parser(__doc__).parse_args().quick
    torch.set_num_threads(1)  # its fastest setting for arrays this small
    report = Report("Autodiff", packages=["numpy", "torch", "autograd"], quick=quick)
    start_up(report, rounds=1 if quick else 7)
    cost_per_op(report, length=20 if quick else 100, rounds=3 if quick else 41)
    scaling(report, (100, 1000) if quick else (10_000, 100_000), rounds=1 if quick else 3)
    report.save()


if __name__ == "__main__":
    main()
