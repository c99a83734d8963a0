"""Causal flash attention's forward in Triton: the peer of ``examples/attention.py`` in bench/."""

import triton
import triton.language as tl

from tests.emulator.triton_matmul import compile_triton


@triton.jit
def _some_keys(
    out, peak, total, queries, k, v, rows, first, last, length, scale,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ON_DIAGONAL: tl.constexpr,
):  # fmt: skip
    """Tiles below the diagonal are whole, so they need no mask of any kind."""
    columns, depth = tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    for left in range(first, last, COLUMNS):
        left = tl.multiple_of(left, COLUMNS)
        places = (left + columns)[:, None] * DEPTH + depth[None, :]
        if ON_DIAGONAL:
            exists = (left + columns)[:, None] < length
            keys, values = tl.load(k + places, exists, 0.0), tl.load(v + places, exists, 0.0)
        else:
            keys, values = tl.load(k + places), tl.load(v + places)
        scores = tl.dot(queries, keys.T)
        if ON_DIAGONAL:
            scores = tl.where((left + columns)[None, :] <= rows[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.math.exp2(scores * scale - new_peak[:, None])
        shrink = tl.math.exp2(peak - new_peak)
        total, peak = total * shrink + tl.sum(weights, 1), new_peak
        out = tl.dot(weights.to(tl.float16), values, out * shrink[:, None])
    return out, peak, total


@triton.jit
def attend(
    q, k, v, o, lse, length, scale, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    top, head = tl.program_id(0) * ROWS, tl.program_id(1).to(tl.int64) * length
    rows = top + tl.arange(0, ROWS)
    places = (head + rows)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    queries = tl.load(q + places, rows[:, None] < length, 0.0)
    k, v = k + head * DEPTH, v + head * DEPTH
    out = tl.zeros((ROWS, DEPTH), tl.float32)
    peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    out, peak, total = _some_keys(
        out, peak, total, queries, k, v, rows, 0, top, length, scale, COLUMNS, DEPTH, False
    )
    last = tl.minimum(top + ROWS, length)
    out, peak, total = _some_keys(
        out, peak, total, queries, k, v, rows, top, last, length, scale, COLUMNS, DEPTH, True
    )
    tl.store(o + places, (out / total[:, None]).to(tl.float16), rows[:, None] < length)
    tl.store(lse + head + rows, peak + tl.math.log2(total), rows < length)


def compile_attention(rows, columns, depth, warps, stages):
    signature = dict.fromkeys("qkvo", "*fp16") | {"lse": "*fp32", "length": "i32", "scale": "fp32"}
    constants = {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}
    return compile_triton(attend, signature, constants, 80, "*", num_warps=warps, num_stages=stages)
