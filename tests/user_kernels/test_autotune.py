import numpy as np
import pytest
from numba import cuda, float32
from numpy.testing import assert_array_equal

import nbops
from nbops.emulator import KernelFault
from nbops.errors import NbopsError, NbopsWarning
from nbops.runtime.timer import Timing
from nbops.tuning import results, search


@pytest.fixture(autouse=True)
def own_results(tmp_path):
    with nbops.flags_guard({"search_budget": 600, "cache_dir": tmp_path / "cache"}):
        yield


@nbops.kernel
def add_reversed(x, y):
    """Right for one block of 64 threads only."""
    staged = cuda.shared.array(64, float32)
    t = cuda.threadIdx.x
    staged[t] = x[t]
    cuda.syncthreads()
    y[t] += staged[cuda.blockDim.x - 1 - t]


def accumulate(x, y, *, threads):
    add_reversed[1, threads](x, y)


def data():
    return np.arange(64, dtype=np.float32), np.full(64, 100, np.float32)


def test_the_emulator_checks_every_candidate_and_times_none(monkeypatch):
    monkeypatch.setattr(search, "measure_interleaved", None)
    tuned = nbops.autotune({"threads": [128, 64, 32]}, device="emulator")(accumulate)
    x, y = data()
    with nbops.profile() as launched, pytest.warns(NbopsWarning, match="2 of the candidates"):
        tuned(x, y)
    assert_array_equal(y, 100 + x[::-1])  # once, though three candidates ran before
    assert len(launched.launches) == 1
    assert tuned.best(x, y) == {"threads": 64}
    heading, *_, faulty, right, wrong = tuned.report(x, y).splitlines()
    assert "nothing is timed" in heading
    assert "out-of-bounds" in faulty
    assert "right, chosen" in right
    assert "array argument 1 is wrong at 63 of 64" in wrong


def test_a_reference_overrules_the_first_candidate():
    def reference(x, y):
        y += x[::-1]

    tuned = nbops.autotune({"threads": [32, 64]}, reference=reference, device="emulator")(
        accumulate
    )
    with pytest.warns(NbopsWarning, match="threads=32"):
        assert tuned.best(*data()) == {"threads": 64}


def test_when_no_candidate_works_the_first_fault_is_shown():
    x, y = data()
    tuned = nbops.autotune([{"threads": 128}, {"threads": 96}], device="emulator")(accumulate)
    with pytest.raises(NbopsError, match="no candidate works") as raised:
        tuned(x, y)
    assert isinstance(raised.value.__cause__, KernelFault)
    assert (y == 100).all()


def test_an_unwritten_result_is_wrong():
    @nbops.autotune({"count": [8, 7]}, device="cpu")
    def copy(x, *, count):
        y = nbops.empty_like(x)
        y[:count] = x[:count]
        return y

    with pytest.warns(NbopsWarning, match=r"count=7.*result is wrong at 1 of 8"):
        copy(np.arange(8.0))


def test_the_fastest_right_candidate_wins_and_is_stored(monkeypatch):
    def scale(nest, factor, *, tile, cheat):
        nest["out"][...] = nest["x"] * factor + cheat

    def timer(device):
        return lambda rivals, _: [Timing(seconds(**calls[0].keywords), 0) for calls in rivals]

    def seconds(tile, cheat):
        return 1 / tile[0] - cheat

    def tuned():
        candidates = {"tile": [(1, 1), (4, 2), (2, 2)], "cheat": [0, 1]}
        return nbops.autotune(candidates, device="cpu")(scale)

    monkeypatch.setattr("nbops.user_kernels.autotune.timer_for", timer)
    nest = {"x": np.ones(6)[::2], "out": np.zeros(3)}
    with pytest.warns(NbopsWarning, match="3 of the candidates"):
        assert tuned().best(nest, 2.0) == {"tile": (4, 2), "cheat": 0}
    assert not nest["out"].any()

    monkeypatch.setattr(search._Search, "attempt", None)
    tuned()(nest, 3.0)  # a float is no part of the key
    assert_array_equal(nest["out"], [3] * 3)
    ((key, _),) = results.stored()
    assert key.problem == "scale({'x': float64[3] strides (16,), 'out': float64[3]}, float)"


def test_the_real_timer_and_keys():
    def total(x, *, pieces):
        return sum(piece.sum() for piece in np.array_split(x, pieces))

    by_shape = nbops.autotune({"pieces": [1, 2]}, device="cpu")(total)
    by_dtype = nbops.autotune({"pieces": [1, 2]}, device="cpu", key=lambda x: x.dtype.name)(total)
    for size in (10, 20):
        assert by_shape(np.ones(size)) == by_dtype(np.ones(size)) == size
    assert len(stored := list(results.stored())) == 3
    assert all(result.measured for _, result in stored)
    assert by_shape(np.ones(30), pieces=7) == 30
    assert len(list(results.stored())) == 3


def test_the_emulator_is_not_timed_by_mistake():
    def on_the_emulator(x, y, *, threads):
        nbops.kernel(add_reversed, "emulator")[1, threads](x, y)

    with pytest.raises(NbopsError, match="it ran on emulator"):
        nbops.autotune({"threads": [64]}, device="cpu")(on_the_emulator)(*data())


def test_an_edited_kernel_is_tuned_again():
    def version(value):
        @nbops.kernel
        def fill(x):
            x[0] = value

        return nbops.autotune({"n": [1]}, device="emulator")(lambda x, n: fill[1, n](x))

    for value in (1, 2, 1):
        version(value)(np.zeros(1))
    assert len(list(results.stored())) == 2


@pytest.mark.parametrize(
    ("candidates", "words"),
    [
        ({"threads": 64}, "list of values for threads"),
        ({"threads": []}, "1 to 4096"),
        (dict.fromkeys("abcdefghij", range(100)), "1 to 4096"),
        ({"dtype": [np.float32]}, "JSON"),
        (accumulate, "a dict of lists or a list of dicts"),
    ],
)
def test_bad_candidates(candidates, words):
    with pytest.raises((TypeError, ValueError), match=words):
        nbops.autotune(candidates)


def test_some_tuned_keywords_without_the_others():
    with pytest.raises(TypeError, match=r"all of \['a', 'b'\]"):
        nbops.autotune({"a": [1], "b": [2]})(lambda a, b: None)(a=1)
