"""``nbops.kernel`` takes the arguments and signatures that ``cuda.jit`` does."""

import enum

import numpy as np
import pytest
from numba import cuda
from numba.cuda import types

import nbops

pytestmark = pytest.mark.parametrize("device", ["emulator", "cuda"])

POINT = np.dtype([("x", np.float32), ("count", np.int64)], align=True)


class Colour(enum.Enum):
    RED, GREEN = 1, 2


class Axis(enum.IntEnum):
    ROW, COLUMN = 0, 1


def test_a_record_is_read_and_written_in_place(device):
    def moved(point, step):
        point.x += step["x"]
        point.count += 1

    points = np.array([(1.5, 0), (2.0, 7)], POINT)
    nbops.kernel(moved, device)[1, 1](points[1], points[0])
    assert points.tolist() == [(1.5, 0), (3.5, 8)]


def test_none_selects_the_code(device):
    def shifted(x, bias, y):
        y[0] = x[0] if bias is None else x[0] + bias[0]

    kernel, x, y = nbops.kernel(shifted, device)[1, 1], np.full(1, 2.0), np.zeros(1)
    kernel(x, None, y)
    assert y[0] == 2
    kernel(x, x, y)
    assert y[0] == 4


def test_enums(device):
    def painted(x, colour, axis):
        x[axis] = 10 if colour == Colour.GREEN else 20

    def valued(x, axis):
        x[0] = axis.value + (axis == Axis.COLUMN)

    kernel, x = nbops.kernel(painted, device)[1, 1], np.zeros(2)
    kernel(x, Colour.GREEN, Axis.ROW)
    kernel(x, Colour.RED, Axis.COLUMN)
    assert x.tolist() == [10, 20]
    nbops.kernel(valued, device)[1, 1](x, Axis.COLUMN)
    assert x[0] == 2


def test_a_signature_needs_no_gpu(device):
    @nbops.kernel(device=device)
    @cuda.jit("void(CPointer(float64), float32, float64[:])", cache=True)
    def scaled(x, factor, y):
        y[cuda.grid(1)] = factor * x[cuda.grid(1)]

    scaled[1, 3](np.arange(3.0), 0.1, cuda.Out(y := np.zeros(3)))
    assert y.tolist() == (np.arange(3.0) * np.float32(0.1)).tolist()


@pytest.mark.parametrize("signature", ["void(f8[:], f4)", [types.void(types.f8[:], types.f4)]])
def test_a_signature_may_be_given_directly(device, signature):
    @nbops.kernel(signature, device)
    def filled(y, value):
        y[0] = value

    filled[1, 1](y := np.zeros(1), 0.1)
    assert y[0] == np.float32(0.1)


def test_an_extension_prepares_an_argument(device):
    class Doubling:
        def prepare_args(self, kind, value, stream, retr):
            if kind != types.float64:
                return kind, value
            retr.append(lambda: finished.append(value))
            return kind, 2 * value

    @cuda.jit(extensions=[Doubling()])
    def filled(y, value):
        y[0] = value

    finished = []
    nbops.kernel(filled, device)[1, 1](y := np.zeros(1), 1.5)
    assert (y[0], finished) == (3, [1.5])
