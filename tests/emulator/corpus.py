"""PTX that we did not write, with the results that it must give.

Inputs are small integers, so every product is exact whatever the order of the sums.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pytest
import torch
from triton.experimental.gluon import language as gl

from nbops.dtypes import FLOAT8S, accumulator
from nbops.emulator import TensorMap, run
from nbops.emulator.memory.tensor_map import Im2colMap
from tests.emulator import triton_kernels as kernels
from tests.emulator.triton_matmul import (
    TRITON_TYPES,
    compile_matmul,
    compile_tma_matmul,
    compile_triton,
)

POISON = 77
SCRATCH = [0, 0]  # two pointers that Triton appends to every kernel


@dataclass
class Case:
    compiled: object
    grid: tuple
    arguments: Callable  # gives fresh (args, [(output, expected), ...])

    @property
    def ptx(self):
        return self.compiled.asm["ptx"]

    def run(self, ptx=None):
        """The report, and whether the results are right."""
        args, pairs = self.arguments()
        metadata = self.compiled.metadata
        block, shared = 32 * metadata.num_warps, metadata.shared
        report = run(ptx or self.ptx, self.grid, block, args + SCRATCH, shared_bytes=shared)
        return report, all(np.array_equal(output, expected) for output, expected in pairs)


def integers(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def exact_product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def descriptors(compiled, *arrays):
    """Triton passes a descriptor as a tensor map, then the shape and the strides."""
    args = []
    for array, meta in zip(arrays, compiled.metadata.tensordesc_meta, strict=True):
        swizzle = (0, 32, 64, 128)[meta["swizzle"]]
        shape, strides, box = array.shape[::-1], array.strides[-2::-1], meta["block_size"][::-1]
        args += [TensorMap(array, shape, strides, box, swizzle), *array.shape]
        args += [stride // array.itemsize for stride in array.strides]
    return args


def matmul(dtype, tile, ta=False, tb=False, warps=4, target=80, tma=False, b_dtype=None):
    m, n, k = 80, 112, 176
    if tma:
        compiled = compile_tma_matmul(dtype, tile, ta, tb, 3, warps, b_dtype)
    else:
        compiled = compile_matmul(dtype, tile, ta, tb, 3, warps, target, b_dtype)

    def arguments():
        a, b = integers((m, k), dtype, 0), integers((k, n), b_dtype or dtype, 1)
        c = np.full((m, n), POISON, accumulator(a.dtype) if a.itemsize == 1 else dtype)
        expected = exact_product(a, b)
        a, b = a.T.copy() if ta else a, b.T.copy() if tb else b
        if tma:
            return [*descriptors(compiled, a, b, c), k], [(c, expected)]
        return [a, b, c, m, n, k, a.shape[1], b.shape[1], n], [(c, expected)]

    return Case(compiled, (-(-m // tile[0]), -(-n // tile[1])), arguments)


def product(m, n, k, transposed, target):
    constants = {"M": m, "N": n, "K": k, "TC": transposed}
    compiled = compile_triton(kernels.product, dict.fromkeys("abc", "*fp16"), constants, target)

    def arguments():
        a, b = integers((m, k), "float16", 0), integers((k, n), "float16", 1)
        c = np.full((n, m) if transposed else (m, n), POISON, "float16")
        return [a, b, c], [(c.T if transposed else c, exact_product(a, b))]

    return Case(compiled, (1,), arguments)


def copy_async(width):
    signature = {"x": "*fp32", "y": "*fp32", "n": "i32"}
    compiled = compile_triton(kernels.copy_async, signature, {"WIDTH": width})

    def arguments():
        x, y = np.arange(1, 97, dtype="float32"), np.full(128 * width, POISON, "float32")
        return [x, y, len(x)], [(y, np.pad(x, (0, len(y) - len(x))))]

    return Case(compiled, (1,), arguments)


def move_box(rank):
    """A box that overhangs its tensor on both sides, with a last chunk that is partly outside."""
    box, shape = (4, 4, 4, 8, 32)[-rank:], (3, 2, 3, 5, 21)[-rank:]
    corner = (-1, 0, -2, -1, -8)[-rank:]
    kind = f"tensordesc<fp16{list(box)},{gl.NVMMASharedLayout(64, 16, rank)!r}>"
    signature = {"source": kind, "target": kind, "flat": "*fp16"}
    signature |= {f"x{axis}": "i32" for axis in range(5)}
    compiled = compile_triton(kernels.move_box, signature, {}, 90, aligned="")

    def arguments():
        storage = integers((*shape[:-1], 24), "float16", 0) + 3
        source, flat = storage[..., : shape[-1]], np.full(box, POISON, "float16")
        padded = np.pad(source, [(-start, size) for start, size in zip(corner, box, strict=True)])
        loaded = padded[tuple(map(slice, box))]
        target = np.full(storage.shape, POISON, "float16")
        expected = target.copy()
        window = expected[(*[slice(1, None)] * (rank - 1), slice(shape[-1]))]
        window[...] = loaded[tuple(map(slice, window.shape))]
        maps = descriptors(compiled, source, target[..., : shape[-1]])
        return [*maps, flat, *corner, *[0] * (5 - rank)], [(flat, loaded), (target, expected)]

    return Case(compiled, (1,), arguments)


def warpgroup_product(swizzle, ta, tb, in_registers=False, keep=1, dtype="float16"):
    result = "int32" if dtype == "int8" else "float32"
    given = "*" + TRITON_TYPES[dtype]
    signature = {"a": given, "b": given, "c": "*i32" if dtype == "int8" else "*fp32", "keep": "u32"}
    constants = {"SWIZZLE": swizzle, "TA": ta, "TB": tb, "IN_REGISTERS": in_registers}
    compiled = compile_triton(kernels.warpgroup_product, signature, constants, 90)

    def arguments():
        a, b, c = (integers((64, 64), kind, i) for i, kind in enumerate((dtype, dtype, result)))
        return [a, b, c, keep], [(c, exact_product(a, b) + keep * c)]

    return Case(compiled, (1,), arguments)


def specialized_matmul():
    kind = f"tensordesc<fp16[128, 32],{gl.NVMMASharedLayout(64, 16, 2)!r}>"
    signature = {"a": kind, "b": "*fp16", "c": "*fp32", "longest": "i32"}
    compiled = compile_triton(kernels.specialized_matmul, signature, {}, 90, aligned="*")

    def arguments():
        a, b = integers((384, 160), "float16", 0), integers((160, 64), "float16", 1)
        c = np.full((384, 64), POISON, "float32")
        used = np.arange(160) < 160 - np.arange(384)[:, None] // 128 * 32
        return [*descriptors(compiled, a), b, c, 5], [(c, exact_product(a * used, b))]

    return Case(compiled, (3,), arguments)


def compile_recent(*arguments, **options):
    pytest.importorskip("triton", "3.9")
    return compile_triton(*arguments, {}, 90, aligned="*", **options)


def multicast():
    kind = f"tensordesc<fp16[32, 64],{gl.NVMMASharedLayout(128, 16, 2, cga_layout=[[0, 0]])!r}>"
    signature = {"source": kind, "out": "*fp16", "steps": "i32"}
    compiled = compile_recent(kernels.multicast_rows, signature, num_ctas=2)

    def arguments():
        x, y = integers((192, 64), "float16", 0), np.full((192, 64), POISON, "float16")
        return [*descriptors(compiled, x), y, 3], [(y, x)]

    return Case(compiled, (4,), arguments)


def exchange():
    compiled = compile_recent(kernels.exchange_halves, dict.fromkeys("xy", "*fp32"), num_ctas=2)

    def arguments():
        x, y = np.arange(1024, dtype="float32"), np.full(1024, POISON, "float32")
        return [x, y], [(y, x)]

    return Case(compiled, (2,), arguments)


def pixels(images, lower, upper, stride, start, offsets, expected):
    """16 pixels of NHWC ``images``. Pairs are (H, W), as Triton takes them."""
    kind = f"tensordesc_im2col<fp16[16, 64],input_rank=4,{gl.NVMMASharedLayout(128, 16, 2)!r}>"
    signature = {"source": kind, "flat": "*fp16"}
    signature |= dict.fromkeys(("n", "h", "w", "c", "down", "right"), "i32")
    compiled = compile_recent(kernels.load_pixels, signature)

    def arguments():
        layout = images.shape[::-1], images.strides[-2::-1], lower[::-1], upper[::-1]
        tensor = Im2colMap(images, *layout, 64, 16, 128, (1, *stride[::-1], 1))
        flat = np.full((16, 64), POISON, "float16")
        return [tensor, *images.shape, 0, 0, 0, 0, flat, *start, *offsets], [(flat, expected)]

    return Case(compiled, (1,), arguments)


def numbered_pixels(corner, start, offset, numbers):
    """The worked examples of Triton's im2col tutorial, whose results are from a GPU."""
    images = np.arange(1, 33, dtype="float16").repeat(64).reshape(2, 4, 4, 64)
    expected = np.repeat(numbers, 64).reshape(16, 64)
    return pixels(images, (corner,) * 2, (corner,) * 2, (1, 1), start, (offset,) * 2, expected)


def convolution_pixels():
    """With the corners that CUTLASS gives a convolution, a copy is a piece of PyTorch's unfold."""
    images = integers((2, 7, 10, 128), "float16", 0)
    taps, stride, padding, dilation = map(np.array, ((3, 3), (2, 3), (2, 1), (1, 2)))
    nchw = torch.tensor(images).float().permute(0, 3, 1, 2)
    patches = torch.nn.functional.unfold(nchw, *map(tuple, (taps, dilation, padding, stride)))
    by_pixel = patches.reshape(2, 128, 3, 3, 5 * 3).permute(2, 3, 0, 4, 1).flatten(2, 3).numpy()
    tap, window = np.array([1, 2]), np.array([3, 1])
    start = 0, *(window * stride - padding), 64
    corners = -padding, padding - (taps - 1) * dilation
    return pixels(images, *corners, stride, start, tap * dilation, by_pixel[1, 2, 10:26, 64:])


CASES = {
    "mma-f16": partial(matmul, "float16", (64, 64, 32)),
    "mma-bf16-transposed": partial(matmul, "bfloat16", (64, 64, 32), ta=True, tb=True),
    "mma-s8": partial(matmul, "int8", (64, 64, 64), tb=True),
    "mma-tf32": partial(matmul, "float32", (64, 32, 16), tb=True),
    **{
        f"{loop}-{a}-{b}": partial(matmul, a, (64, 64, 64), tb=True, b_dtype=b, **options)
        for loop, options in (("mma", {"target": 89}), ("wgmma", {"tma": True}))
        for a in FLOAT8S
        for b in FLOAT8S
    },
    "mma-narrow": partial(matmul, "float16", (16, 32, 16)),
    "mma-narrow-transposed": partial(matmul, "float16", (16, 32, 16), tb=True),
    **{f"cp.async-{4 * width}": partial(copy_async, width) for width in (1, 2, 4)},
    "wgmma-cp.async": partial(matmul, "float16", (128, 64, 32), warps=8, target=90),
    "wgmma-tma-f16": partial(matmul, "float16", (64, 256, 32), tma=True),
    "wgmma-tma-bf16": partial(matmul, "bfloat16", (64, 64, 64), ta=True, tb=True, tma=True),
    "wgmma-tma-s8": partial(matmul, "int8", (64, 64, 32), tb=True, tma=True),
    "wgmma-tma-tf32": partial(matmul, "float32", (64, 32, 32), tb=True, tma=True),
    **{
        f"wgmma-{major}-major-{swizzle}": partial(warpgroup_product, swizzle, ta, not ta)
        for major, ta in (("k", False), ("mn", True))
        for swizzle in (32, 64, 128)
    },
    "wgmma-mixed-major": partial(warpgroup_product, 128, False, False),
    "wgmma-discard": partial(warpgroup_product, 128, False, True, keep=0),
    **{
        f"wgmma-registers-{dtype}": partial(warpgroup_product, 64, False, True, True, dtype=dtype)
        for dtype in ("float16", "bfloat16", "int8")
    },
    "stmatrix-transposed": partial(product, 64, 64, 32, True, 90),
    **{f"tma-{rank}d": partial(move_box, rank) for rank in (2, 3, 4, 5)},
    "warp-specialized": specialized_matmul,
    "multicast": multicast,
    "cluster-exchange": exchange,
    "im2col-padded": partial(
        numbered_pixels, -1, (0, -1, -1, 0), 0, [0, 0, 0, 0, 0, 1, 2, 3, 0, 5, 6, 7, 0, 9, 10, 11]
    ),
    "im2col-offset": partial(numbered_pixels, -1, (0, -1, -1, 0), 1, range(1, 17)),
    "im2col-next-image": partial(numbered_pixels, 0, (0, 1, 3, 0), 0, range(8, 24)),
    "im2col-convolution": convolution_pixels,
}


@cache
def case(name):
    return CASES[name]()
