"""The batch norm and max pooling loops of ``channelwise``. Arrays are pointers to dense memory.

Channels are innermost and free of branches, so that LLVM turns those loops into vector code.
"""

import math
from typing import Any


def moments(x: Any, out: Any, rows: int, channels: int) -> None:
    """Write each channel's mean and sum of squared deviations to the zeroed rows of ``out``."""
    for row in range(rows):
        for c in range(channels):  # distances from the first row keep a constant channel exact
            out[c] += x[row * channels + c] * 1.0 - x[c]
    for c in range(channels):
        out[c] = x[c] + out[c] / rows
    for row in range(rows):
        for c in range(channels):
            deviation = x[row * channels + c] - out[c]
            out[channels + c] += deviation * deviation


def normalise(x: Any, vectors: Any, y: Any, rows: int, channels: int) -> None:
    """Apply a batch norm. The rows of ``vectors`` are the mean, the scale and the bias."""
    for row in range(rows):
        for c in range(channels):
            centred = x[row * channels + c] - vectors[c]
            y[row * channels + c] = centred * vectors[channels + c] + vectors[2 * channels + c]


def gradient_sums(dy: Any, x: Any, mean: Any, out: Any, rows: int, channels: int) -> None:
    """Add the sums of ``dy`` and of ``dy * (x - mean)`` to the two float64 rows of ``out``."""
    for row in range(rows):
        for c in range(channels):
            gradient = dy[row * channels + c]
            out[c] += gradient
            out[channels + c] += gradient * (x[row * channels + c] - mean[c])


def max_pool(x: Any, y: Any, won: Any, sizes: Any, images: int) -> None:
    """Max-pool images. The first of several maxima wins, and a NaN is a maximum."""
    height, width, channels, rows, columns = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
    taps_y, taps_x, step_y, step_x = sizes[5], sizes[6], sizes[7], sizes[8]
    for pixel in range(images * rows * columns):
        image, to = pixel // (rows * columns), pixel * channels
        top = pixel // columns % rows * step_y - sizes[9]
        left = pixel % columns * step_x - sizes[10]
        first_r, first_s = max(-top, 0), max(-left, 0)
        for c in range(channels):
            y[to + c] = -math.inf
            won[to + c] = first_r * taps_x + first_s
        for r in range(first_r, min(taps_y, height - top)):
            for s in range(first_s, min(taps_x, width - left)):
                at = ((image * height + top + r) * width + left + s) * channels
                for c in range(channels):
                    value, best, winner = x[at + c], y[to + c], won[to + c]
                    wins = (not value <= best) & (best == best)
                    y[to + c] = value if wins else best
                    won[to + c] = r * taps_x + s if wins else winner


def max_unpool(dx: Any, dy: Any, won: Any, sizes: Any, images: int) -> None:
    """Backward of ``max_pool``: each line of ``dx`` gathers from the windows that cover it."""
    height, width, channels, rows, columns = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
    taps_y, taps_x, step_y, step_x = sizes[5], sizes[6], sizes[7], sizes[8]
    for line in range(images * height):
        image, padded_y = line // height, line % height + sizes[9]
        for i in range(line * width * channels, (line + 1) * width * channels):
            dx[i] = 0
        zero = dx[line * width * channels]  # of the array's own type
        first_p = max((padded_y - taps_y) // step_y + 1, 0)
        for p in range(first_p, min(padded_y // step_y + 1, rows)):
            for q in range(columns):
                at, left = ((image * rows + p) * columns + q) * channels, q * step_x - sizes[10]
                for s in range(max(-left, 0), min(taps_x, width - left)):
                    tap = (padded_y - p * step_y) * taps_x + s
                    to = (line * width + left + s) * channels
                    for c in range(channels):
                        gradient = dy[at + c]
                        dx[to + c] += gradient if won[at + c] == tap else zero
