"""Kernels as a CUDA course would write them. None knows of nbops."""

import math

import numpy as np
from numba import cuda, float32, int32

TILE = 16
THREADS = 128
SCANNED = 2 * THREADS
WINDOW = THREADS + 4
ALL_LANES = 0xFFFFFFFF
BLUR = np.array([1, 4, 6, 4, 1], np.float32) / 16


def saxpy(a, x, y):
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        y[i] += a * x[i]


@cuda.jit
def tiled_matmul(a, b, c):
    a_tile = cuda.shared.array((TILE, TILE), float32)
    b_tile = cuda.shared.array((TILE, TILE), float32)
    column, row = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for start in range(0, a.shape[1], TILE):
        inside_a = row < a.shape[0] and start + x < a.shape[1]
        inside_b = column < b.shape[1] and start + y < b.shape[0]
        a_tile[y, x] = a[row, start + x] if inside_a else float32(0)
        b_tile[y, x] = b[start + y, column] if inside_b else float32(0)
        cuda.syncthreads()
        for k in range(TILE):
            total += a_tile[y, k] * b_tile[k, x]
        cuda.syncthreads()
    if row < c.shape[0] and column < c.shape[1]:
        c[row, column] = total


def tree_sum(x, total):
    partial = cuda.shared.array(0, np.float64)
    t, i = cuda.threadIdx.x, cuda.grid(1)
    partial[t] = x[i] if i < x.size else 0.0
    cuda.syncthreads()
    step = cuda.blockDim.x // 2
    while step > 0:
        if t < step:
            partial[t] += partial[t + step]
        cuda.syncthreads()
        step //= 2
    if t == 0:
        cuda.atomic.add(total, 0, partial[0])


def blelloch_scan(x, out):
    tree = cuda.shared.array(SCANNED, int32)
    t, row = cuda.threadIdx.x, cuda.blockIdx.x
    tree[2 * t], tree[2 * t + 1] = x[row, 2 * t], x[row, 2 * t + 1]
    step = 1
    while step <= THREADS:
        cuda.syncthreads()
        right = (t + 1) * 2 * step - 1
        if right < SCANNED:
            tree[right] += tree[right - step]
        step *= 2
    if t == 0:
        tree[SCANNED - 1] = 0
    while step > 1:
        step //= 2
        cuda.syncthreads()
        right = (t + 1) * 2 * step - 1
        if right < SCANNED:
            tree[right - step], tree[right] = tree[right], tree[right] + tree[right - step]
    cuda.syncthreads()
    out[row, 2 * t], out[row, 2 * t + 1] = tree[2 * t], tree[2 * t + 1]


def histogram(data, bins):
    private = cuda.shared.array(256, np.uint32)
    for i in range(cuda.threadIdx.x, 256, cuda.blockDim.x):
        private[i] = 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), len(data), cuda.gridsize(1)):
        cuda.atomic.add(private, data[i], 1)
    cuda.syncthreads()
    for i in range(cuda.threadIdx.x, 256, cuda.blockDim.x):
        cuda.atomic.add(bins, i, private[i])


def transpose(a, out):
    tile = cuda.shared.array((32, 33), float32)
    x, top, left = cuda.threadIdx.x, cuda.blockIdx.y * 32, cuda.blockIdx.x * 32
    for y in range(cuda.threadIdx.y, 32, 8):
        if top + y < a.shape[0] and left + x < a.shape[1]:
            tile[y, x] = a[top + y, left + x]
    cuda.syncthreads()
    for y in range(cuda.threadIdx.y, 32, 8):
        if left + y < out.shape[0] and top + x < out.shape[1]:
            out[left + y, top + x] = tile[x, y]


def laplacian_3d(u, out):
    k, j, i = cuda.grid(3)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1 and 0 < k < u.shape[2] - 1:
        around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
        out[i, j, k] = around + u[i, j, k - 1] + u[i, j, k + 1] - 6 * u[i, j, k]


def blur(x, out):
    window = cuda.shared.array(WINDOW, float32)
    weights = cuda.const.array_like(BLUR)
    t, first = cuda.threadIdx.x, cuda.blockIdx.x * THREADS
    for i in range(t, WINDOW, THREADS):
        window[i] = x[first + i - 2] if 0 <= first + i - 2 < x.size else float32(0)
    cuda.syncthreads()
    if first + t < x.size:
        total = float32(0)
        for tap in range(5):
            total += weights[tap] * window[t + tap]
        out[first + t] = total


@cuda.jit(device=True)
def warp_max_and_sum(largest, total):
    for distance in (16, 8, 4, 2, 1):
        other = cuda.shfl_xor_sync(ALL_LANES, largest, distance)
        other_total = cuda.shfl_xor_sync(ALL_LANES, total, distance)
        both = max(largest, other)
        total = total * math.exp(largest - both) + other_total * math.exp(other - both)
        largest = both
    return largest, total


def softmax(x, out):
    row = x[cuda.blockIdx.x]
    largest, total = float32(-1e30), float32(0)
    for i in range(cuda.laneid, row.size, 32):
        both = max(largest, row[i])
        total = total * math.exp(largest - both) + math.exp(row[i] - both)
        largest = both
    largest, total = warp_max_and_sum(largest, total)
    for i in range(cuda.laneid, row.size, 32):
        out[cuda.blockIdx.x, i] = math.exp(row[i] - largest) / total


def compact_positive(x, out, count):
    i = cuda.grid(1)
    keep = i < x.size and x[i] > 0
    voters = cuda.ballot_sync(ALL_LANES, keep)
    first = 0
    if cuda.laneid == 0:
        first = cuda.atomic.add(count, 0, cuda.popc(voters))
    first = cuda.shfl_sync(ALL_LANES, first, 0)
    if keep:
        out[first + cuda.popc(voters & cuda.lanemask_lt())] = x[i]


def bitonic_sort(keys):
    held = cuda.shared.array(THREADS, float32)
    t = cuda.threadIdx.x
    held[t] = keys[t]
    size = 2
    while size <= THREADS:
        distance = size // 2
        while distance:
            cuda.syncthreads()
            partner = t ^ distance
            if partner > t and (held[t] > held[partner]) == (t & size == 0):
                held[t], held[partner] = held[partner], held[t]
            distance //= 2
        size *= 2
    cuda.syncthreads()
    keys[t] = held[t]


def median_of_five(x, out):
    i = cuda.grid(1)
    if i >= out.size:
        return
    window = cuda.local.array(5, float32)
    for count in range(5):
        place = count
        while place > 0 and window[place - 1] > x[i + count]:
            window[place] = window[place - 1]
            place -= 1
        window[place] = x[i + count]
    out[i] = window[2]


@cuda.jit(device=True)
def escape_time(c, limit):
    z = 0j
    for step in range(limit):
        z = z * z + c
        if z.real * z.real + z.imag * z.imag > 4:
            return step
    return limit


def mandelbrot(corner, pixel, image, limit=20):
    x, y = cuda.grid(2)
    if y < image.shape[0] and x < image.shape[1]:
        image[y, x] = escape_time(corner + complex(x * pixel[0], y * pixel[1]), limit)


def sparse_matvec(matrix, x, y):
    starts, columns, values = matrix
    row = cuda.grid(1)
    if row < y.size:
        total = 0.0
        for i in range(starts[row], starts[row + 1]):
            total += values[i] * x[columns[i]]
        y[row] = total


def black_scholes_call(spot, strike, years, rate, volatility, price):
    i = cuda.grid(1)
    if i < price.size:
        spread = volatility * math.sqrt(years[i])
        d = (math.log(spot[i] / strike) + rate * years[i]) / spread + spread / 2
        paid = strike * math.exp(-rate * years[i]) * math.erfc((spread - d) / math.sqrt(2))
        price[i] = (spot[i] * math.erfc(-d / math.sqrt(2)) - paid) / 2
