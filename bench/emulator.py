"""The emulator beside Numba's CUDA simulator

Both run a kernel on the CPU so that it can be debugged. Neither time says anything about a GPU.
The emulator has every check on. Each runs in a process of its own, and its first launch is timed
apart.
"""

import tempfile
from functools import partial

import numpy as np
from _common import in_new_process, run_page, time_once
from numba import cuda, float32

import nbops
from nbops.benchmark.cases import Case
from nbops.benchmark.pages import Page
from nbops.benchmark.results import Row

TILE = 16
LOOP = 5000
WANTED_RATIO = 100


def tiled_matmul(a, b, c):
    a_tile = cuda.shared.array((TILE, TILE), float32)
    b_tile = cuda.shared.array((TILE, TILE), float32)
    column, row = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for start in range(0, a.shape[1], TILE):
        a_tile[y, x] = 0
        b_tile[y, x] = 0
        if row < a.shape[0] and start + x < a.shape[1]:
            a_tile[y, x] = a[row, start + x]
        if column < b.shape[1] and start + y < b.shape[0]:
            b_tile[y, x] = b[start + y, column]
        cuda.syncthreads()
        for k in range(TILE):
            total += a_tile[y, k] * b_tile[k, x]
        cuda.syncthreads()
    if row < c.shape[0] and column < c.shape[1]:
        c[row, column] = total


def running_sum(x, y):
    row, total = cuda.grid(1), 0.0
    for i in range(x.shape[1]):
        total += x[row, i]
        y[row, i] = total


def kernel_of(function, simulate):
    return cuda.jit(function) if simulate else nbops.kernel(function, device="emulator")


def loop_seconds(simulate, thread_counts):
    """Time a launch with each number of threads, and check its result."""
    kernel, seconds = kernel_of(running_sum, simulate), []
    for threads in thread_counts:
        x = np.random.default_rng(threads).random((threads, LOOP))
        seconds.append(time_once(partial(kernel[1, threads], x, y := np.full_like(x, np.nan))))
        np.testing.assert_allclose(y, x.cumsum(1))
    return seconds


def launch_seconds(simulate, sizes):
    """Time a launch at each size, and check its result."""
    kernel, seconds = kernel_of(tiled_matmul, simulate), []
    for size in sizes:
        a, b = np.random.default_rng(size).standard_normal((2, size, size), np.float32)
        c, blocks = np.full_like(a, np.nan), -(-size // TILE)
        seconds.append(time_once(partial(kernel[(blocks, blocks), (TILE, TILE)], a, b, c)))
        np.testing.assert_allclose(c, a.astype(np.float64) @ b, atol=1e-3)
    return seconds


def launches(simulate, sizes, timed=launch_seconds, **environment):
    """Numba decides as it is imported whether to simulate, so this takes a new process."""
    environment["NUMBA_ENABLE_CUDASIM"] = str(int(simulate))
    return in_new_process(timed, simulate, sizes, **environment)


def matmul(settings):
    """The textbook tiled matmul in 16 x 16 blocks, best of 3"""

    def run(size):
        sizes = [TILE] + [size] * (settings.repeats or 3)
        theirs, ours = (min(launches(simulate, sizes)[1:]) for simulate in (True, False))
        return Row(facts={"simulator s": theirs, "emulator s": ours, "times faster": theirs / ours})

    sizes = [32] if settings.quick else [32, 64, 100, 128]
    return [Case(f"{size}x{size}", partial(run, size)) for size in sizes]


def long_loop(settings):
    """The emulator's worst case: a running sum along each thread's row, in µs a step, best of 3"""

    def run(threads):
        counts = [threads] * (1 + (settings.repeats or 3))
        theirs, ours = (min(launches(x, counts, loop_seconds)[1:]) / LOOP for x in (True, False))
        steps = {"simulator": 1e6 * theirs, "emulator": 1e6 * ours}
        return Row(facts=steps | {"times the simulator's": ours / theirs})

    counts = [1] if settings.quick else [1, 4, 32, 256]
    return [Case(f"block of {threads}", partial(run, threads)) for threads in counts]


def first_launch(settings):
    """The first launch of a process, in seconds"""

    def run():
        runs = {"emulator, compiling": False, "emulator, cached": False, "simulator": True}
        with tempfile.TemporaryDirectory() as cache:
            first = partial(launches, sizes=[TILE], FLAGS_cache_dir=cache)
            return Row(facts={name: first(simulate)[0] for name, simulate in runs.items()})

    yield Case("one block", run)


def goals(matmuls, *_):
    case, ratio = matmuls[-1].case, matmuls[-1].facts["times faster"]
    yield f"at least {WANTED_RATIO} times faster at {case}: {ratio:.0f}", ratio >= WANTED_RATIO


PAGE = Page({"simulator": matmul, "long loop": long_loop, "first launch": first_launch}, goals)

if __name__ == "__main__":
    run_page(__file__)
