"""Causal flash attention from the tiles of ``nbops.isa``: forward, backward, and a Hopper forward.

    python examples/attention.py    # checks it and tunes it; with a GPU, times it beside PyTorch

q, k and v are float16, ``[..., length, depth]``, with a depth of 32, 64 or 128. Scores are kept
in units of log2, as the GPU's exponential is to base 2.
"""

import functools
import math

import numpy as np
from numba import cuda

import nbops
from nbops import isa, ops

DEPTHS = 32, 64, 128
LOG2_E = math.log2(math.e)
RTOL = 3 * 4e-3  # a gradient is rounded to float16 three times: in o, in the slopes and at the end
BACKWARD_ROWS, BACKWARD_COLUMNS, BACKWARD_THREADS = 64, 32, 128


@cuda.jit(device=True, forceinline=True)
def causal(scores, top, left):
    """Without the keys that come after their query."""
    rows, columns = isa.indices(scores.shape)
    return isa.where(columns + left <= rows + top, scores, -math.inf)


@cuda.jit(device=True, forceinline=True)
def online_softmax(scores, scale, peak, total, out):
    """One more tile's weights. What was summed under the old maximum shrinks to the new one."""
    new_peak = max(peak, scores.max(axis=1) * scale)
    weights = math.exp2(scores * scale - new_peak)
    shrink = math.exp2(peak - new_peak)
    return weights.astype(np.float16), new_peak, total * shrink + weights.sum(axis=1), out * shrink


@cuda.jit(device=True, forceinline=True)
def stretches(top, rows, columns, length):
    """The first step, the first that needs a mask, and the end: in 32 bits, as a loop's counter."""
    end = (min(top + rows, length) + columns - 1) // columns
    return np.int32(0), np.int32(top // columns), np.int32(end)


@functools.cache
def forward_kernel(rows, columns, depth):
    """A block keeps ``rows`` queries in registers, and takes ``columns`` keys at a time."""
    scale = LOG2_E / math.sqrt(depth)

    @nbops.kernel
    def attend(q, k, v, o, lse):
        head, top = cuda.blockIdx.x, (cuda.gridDim.y - 1 - cuda.blockIdx.y) * rows  # longest first
        keys = isa.shared_tile((2, columns, depth), np.float16)
        values = isa.shared_tile((2, columns, depth), np.float16)
        isa.copy(keys[0], k[head])
        isa.copy(values[0], v[head])
        isa.cp_async_commit()
        queries, out = isa.load(q[head], (top, 0), (rows, depth)), isa.full((rows, depth), 0.0)
        peak, total = isa.full((rows, 1), -math.inf), isa.full((rows, 1), 0.0)
        ends = stretches(top, rows, columns, k.shape[1])
        for on_diagonal in isa.static_range(2):  # only the last few tiles need a mask
            step = ends[on_diagonal]
            while step < ends[on_diagonal + 1]:
                isa.cp_async_wait(0)
                cuda.syncthreads()
                isa.copy(keys[step + 1], k[head], ((step + 1) * columns, 0))
                isa.copy(values[step + 1], v[head], ((step + 1) * columns, 0))
                isa.cp_async_commit()
                scores = isa.dot(queries, keys[step].T)
                scores = causal(scores, top, step * columns) if on_diagonal else scores
                weights, peak, total, out = online_softmax(scores, scale, peak, total, out)
                out = isa.dot(weights, values[step], out)
                step = np.int32(step + 1)
        isa.cp_async_wait(0)
        isa.store(o[head], out * (1 / total), (top, 0))
        isa.store(lse[head], peak + math.log2(total), top)

    return attend


@functools.cache
def hopper_forward_kernel(rows, columns, depth, threads):
    """One further thread feeds a ring by TMA, while the warpgroups multiply by wgmma."""
    scale, stages = LOG2_E / math.sqrt(depth), 3

    @nbops.kernel
    def attend_on_hopper(q, k, v, o, lse):
        head, top = cuda.blockIdx.x, (cuda.gridDim.y - 1 - cuda.blockIdx.y) * rows
        queries = isa.shared_tile((rows, depth), np.float16)
        keys = isa.shared_tile((stages, columns, depth), np.float16)
        values = isa.shared_tile((stages, columns, depth), np.float16)
        started, landed = isa.mbarriers(1, 1), isa.mbarriers(stages, 2)
        free = isa.mbarriers(stages, threads)
        ends = stretches(top, rows, columns, k.shape[1])
        if cuda.threadIdx.x == threads:
            isa.tma_load(queries, q, (head, top, 0), started[0])
            for step in range(ends[2]):
                if step >= stages:
                    free[step - stages].wait()
                isa.tma_load(keys[step], k, (head, step * columns, 0), landed[step])
                isa.tma_load(values[step], v, (head, step * columns, 0), landed[step])
        if cuda.threadIdx.x >= threads:
            return
        out = isa.full((rows, depth), 0.0)
        peak, total = isa.full((rows, 1), -math.inf), isa.full((rows, 1), 0.0)
        started[0].wait()
        for on_diagonal in isa.static_range(2):
            for step in range(ends[on_diagonal], ends[on_diagonal + 1]):
                landed[step].wait()
                scores = isa.wgmma(queries, keys[step].T)
                scores = causal(scores, top, step * columns) if on_diagonal else scores
                weights, peak, total, out = online_softmax(scores, scale, peak, total, out)
                out = isa.wgmma(weights, values[step], out)
                free[step].arrive()
        isa.store(o[head], out * (1 / total), (top, 0))
        isa.store(lse[head], peak + math.log2(total), top)

    return attend_on_hopper


@functools.cache
def backward_kernels(depth):
    """One sums over keys and one over queries. Each makes the weights again, to need no atomics."""
    rows, columns, root = BACKWARD_ROWS, BACKWARD_COLUMNS, 1 / math.sqrt(depth)
    scale = root * LOG2_E

    @cuda.jit(device=True, forceinline=True)
    def fetch(first_ring, first, second_ring, second, step):
        isa.copy(first_ring[step], first, (step * columns, 0))
        isa.copy(second_ring[step], second, (step * columns, 0))
        isa.cp_async_commit()

    @nbops.kernel
    def query_gradients(q, k, v, o, lse, do, dlse, delta, dq):
        head, top = cuda.blockIdx.x, (cuda.gridDim.y - 1 - cuda.blockIdx.y) * rows
        keys = isa.shared_tile((2, columns, depth), np.float16)
        values = isa.shared_tile((2, columns, depth), np.float16)
        fetch(keys, k[head], values, v[head], 0)
        queries = isa.load(q[head], (top, 0), (rows, depth))
        upstream = isa.load(do[head], (top, 0), (rows, depth))
        # What the softmax takes off each gradient of a weight.
        mean = (upstream * isa.load(o[head], (top, 0), (rows, depth))).sum(axis=1)
        mean -= isa.load(dlse[head], top, (rows, 1)) * LOG2_E
        isa.store(delta[head], mean, top)
        norm, sums = isa.load(lse[head], top, (rows, 1)), isa.full((rows, depth), 0.0)
        for step in range(stretches(top, rows, columns, k.shape[1])[2]):
            isa.cp_async_wait(0)
            cuda.syncthreads()
            fetch(keys, k[head], values, v[head], step + 1)
            scores = causal(isa.dot(queries, keys[step].T), top, step * columns)
            slopes = math.exp2(scores * scale - norm) * (isa.dot(upstream, values[step].T) - mean)
            sums = isa.dot(slopes.astype(np.float16), keys[step], sums)
        isa.cp_async_wait(0)
        isa.store(dq[head], sums * root, (top, 0))

    @nbops.kernel
    def key_gradients(q, k, v, lse, do, delta, dk, dv):
        head, top = cuda.blockIdx.x, cuda.blockIdx.y * rows
        keys = isa.shared_tile((rows, depth), np.float16)
        values = isa.shared_tile((rows, depth), np.float16)
        queries = isa.shared_tile((2, columns, depth), np.float16)
        upstream = isa.shared_tile((2, columns, depth), np.float16)
        isa.copy(keys, k[head], (top, 0))
        isa.copy(values, v[head], (top, 0))
        fetch(queries, q[head], upstream, do[head], top // columns)
        key_sums, value_sums = isa.full((rows, depth), 0.0), isa.full((rows, depth), 0.0)
        key, query = isa.indices((rows, columns))  # the scores are transposed here
        for step in range(top // columns, (q.shape[1] + columns - 1) // columns):
            isa.cp_async_wait(0)
            cuda.syncthreads()
            fetch(queries, q[head], upstream, do[head], step + 1)
            left = step * columns
            logs = isa.dot(keys, queries[step].T) * scale - isa.load(lse[head], left, (1, columns))
            weights = isa.where(key + top <= query + left, math.exp2(logs), 0.0)
            value_sums = isa.dot(weights.astype(np.float16), upstream[step], value_sums)
            slopes = isa.dot(values, upstream[step].T) - isa.load(delta[head], left, (1, columns))
            key_sums = isa.dot((weights * slopes).astype(np.float16), queries[step], key_sums)
        isa.cp_async_wait(0)
        isa.store(dk[head], key_sums * root, (top, 0))
        isa.store(dv[head], value_sums, (top, 0))

    return query_gradients, key_gradients


def by_head(x, trailing=2):
    """A dense, aligned array, with its leading axes as one."""
    start = x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr
    x = x if x.flags.c_contiguous and start % 16 == 0 else x.copy(order="C")
    return x.reshape(math.prod(x.shape[:-trailing]), *x.shape[-trailing:])


def result_shapes(q, k, v):
    if not (q.shape == k.shape == v.shape and len(q.shape) > 1 and q.shape[-1] in DEPTHS):
        raise ValueError(f"q, k and v need one shape, with a depth in {DEPTHS}; got {q.shape}")
    if not q.dtype == k.dtype == v.dtype == np.float16:
        raise TypeError(f"q, k and v must be float16, got {q.dtype}, {k.dtype} and {v.dtype}")
    return nbops.Spec(q.shape, np.float16), nbops.Spec(q.shape[:-1], np.float32)


def forward(q, k, v, *, rows, columns, threads, hopper):
    """The result, and each query's log2 of the sum of its weights, which the backward needs."""
    o, lse = (nbops.empty_like(q, each.dtype, shape=each.shape) for each in result_shapes(q, k, v))
    *inputs, out = map(by_head, (q, k, v, o))
    heads, length, depth = out.shape
    grid = heads, -(-length // rows)
    if o.size and hopper:
        kernel = hopper_forward_kernel(rows, columns, depth, threads)
        kernel[grid, threads + 128](*map(isa.tensor_map, inputs), out, by_head(lse, 1))
    elif o.size:
        forward_kernel(rows, columns, depth)[grid, threads](*inputs, out, by_head(lse, 1))
    return o, lse


def backward(grads, results, q, k, v):
    gradients = [nbops.empty_like(x) for x in (q, k, v)]
    q, k, v, o, do, dq, dk, dv = map(by_head, (q, k, v, results[0], grads[0], *gradients))
    lse, dlse = by_head(results[1], 1), by_head(grads[1], 1)
    delta = nbops.empty_like(lse)
    launch = (len(q), -(-q.shape[1] // BACKWARD_ROWS)), BACKWARD_THREADS
    if q.size:
        of_queries, of_keys = backward_kernels(q.shape[2])
        of_queries[launch](q, k, v, o, lse, do, dlse, delta, dq)
        of_keys[launch](q, k, v, lse, do, delta, dk, dv)
    return gradients


def tuned(hopper, *tiles):
    names = "rows", "columns", "threads"
    candidates = [dict(zip(names, tile, strict=True), hopper=hopper) for tile in tiles]
    return nbops.autotune(candidates)(forward)


on_ampere = tuned(False, (64, 64, 128), (128, 64, 128), (128, 64, 256), (128, 32, 128))
on_hopper = tuned(True, (128, 64, 256), (128, 128, 256))


def in_plain_ops(q, k, v):
    dtype = np.promote_types(q.dtype, np.float32)
    positions = ops.arange(q.shape[-2], device=q.device)
    scores = q.astype(dtype) @ k.astype(dtype).mT / math.sqrt(q.shape[-1])
    scores = np.where(positions <= positions[:, None], scores, -math.inf)
    out = ops.softmax(scores) @ v.astype(dtype)
    return out.astype(q.dtype), ops.logsumexp(scores, -1) * LOG2_E


def make_op(name, launch):
    return nbops.define_op(name, launch, result_shapes, grad_kernel=backward)


attention = make_op("attention", on_ampere)
hopper_attention = make_op("hopper_attention", on_hopper)


def time_beside_pytorch(forwards, shape=(4, 32, 4096, 64)):
    import cupy
    import torch

    peer = torch.nn.functional.scaled_dot_product_attention
    tensors = [torch.randn(shape, dtype=torch.float16, device="cuda") for _ in range(4)]
    *inputs, do = map(cupy.from_dlpack, tensors)
    *leaves, upstream = (x.clone().requires_grad_() for x in tensors)
    flops = 2 * math.prod(shape) * shape[-2]  # of the half that the mask leaves
    calls = {"PyTorch": lambda: peer(*tensors[:3], is_causal=True)}
    calls |= {name: functools.partial(launch, *inputs) for name, launch in forwards.items()}
    timings = nbops.benchmark.measure("cuda", calls)
    print("Forward", nbops.benchmark.table(timings, flops=flops), sep="\n")
    o, results = peer(*leaves, is_causal=True), on_ampere(*inputs)
    grads = do, cupy.zeros_like(results[1])
    calls = {
        "PyTorch": lambda: torch.autograd.grad(o, leaves, upstream, retain_graph=True),
        "nbops": lambda: backward(grads, results, *inputs),
    }
    timings = nbops.benchmark.measure("cuda", calls)
    print("Backward", nbops.benchmark.table(timings, flops=flops * 5 // 2), sep="\n")


def main():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 77, 64)).astype(np.float16)
    on_gpu = forward_kernel(128, 64, 64).device.startswith("cuda")
    has_wgmma = on_gpu and cuda.get_current_device().compute_capability == (9, 0)
    for op, device in ((attention, "emulator"), (hopper_attention, "emulator:sm_90")):
        device = "cuda" if on_gpu and (op is attention or has_wgmma) else device
        cases = nbops.testing.check_op(
            op, q, k, v, reference=in_plain_ops, keep=[64], order=1, device=device, rtol=RTOL
        )
        print(f"{op.__name__} is right in {len(cases)} cases on {device}")
    if on_gpu:
        time_beside_pytorch({"mma.sync": on_ampere} | ({"wgmma": on_hopper} if has_wgmma else {}))


if __name__ == "__main__":
    main()
