"""The checked emulator against Numba's CUDA simulator, on the textbook tiled matmul.

Both run a kernel on the CPU so that it can be debugged. Neither time says anything about a GPU.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import _report
import numpy as np
from numba import cuda, float32

TILE = 16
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


def seconds_of(kernel, size):
    """One checked launch."""
    a, b = np.random.default_rng(size).standard_normal((2, size, size), np.float32)
    c = np.full_like(a, np.nan)
    blocks = -(-size // TILE)
    start = time.perf_counter()
    kernel[(blocks, blocks), (TILE, TILE)](a, b, c)
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, atol=1e-3)
    return seconds


def measure(runner, sizes, repeats):
    """The first launch of all, then the best of each size."""
    if runner == "simulator":
        kernel = cuda.jit(tiled_matmul)
    else:
        import nbops

        kernel = nbops.kernel(tiled_matmul, device="emulator")
    first = seconds_of(kernel, TILE)
    return first, [min(seconds_of(kernel, size) for _ in range(repeats)) for size in sizes]


def in_own_process(runner, sizes, repeats, cache):
    """Numba decides as it is imported whether to simulate."""
    environment = os.environ | {"FLAGS_cache_dir": cache}
    environment["NUMBA_ENABLE_CUDASIM"] = str(int(runner == "simulator"))
    command = [sys.executable, __file__, "--child", json.dumps([runner, sizes, repeats])]
    child = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(child.stdout)


def main():
    parser = _report.parser(__doc__)
    parser.add_argument("--child", type=json.loads, help="used by the script itself")
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(*options.child)))
        return
    sizes, repeats = ([32], 1) if options.quick else ([32, 64, 100, 128], 3)
    with tempfile.TemporaryDirectory() as cache:
        compiling, ours = in_own_process("emulator", sizes, repeats, cache)
        cached, _ = in_own_process("emulator", [], repeats, cache)
        starting, theirs = in_own_process("simulator", sizes, repeats, cache)
    report = _report.Report(
        "The emulator and Numba's simulator",
        packages=["numpy", "numba", "numba-cuda"],
        quick=options.quick,
    )
    ratios = [simulated / emulated for simulated, emulated in zip(theirs, ours, strict=True)]
    report.table(
        f"Tiled float32 matmul in {TILE} x {TILE} blocks, best of {repeats}",
        list(zip(sizes, theirs, ours, map(round, ratios), strict=True)),
        ["size", "simulator s", "emulator s", "times faster"],
    )
    report.text(
        "The emulator has every check on. Its times leave out the first launch, which for one "
        f"block took {compiling:.2f} s with compiling and {cached:.2f} s from the disk cache. "
        f"The simulator's took {starting:.2f} s."
    )
    report.target(
        f"at least {WANTED_RATIO} times faster at size {sizes[-1]}: {ratios[-1]:.0f}",
        ratios[-1] >= WANTED_RATIO,
    )
    report.save()


if __name__ == "__main__":
    main()
