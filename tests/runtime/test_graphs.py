"""Replaying launches from CuPy's graphs."""

import numpy as np
import pytest

from nbops.errors import NbopsWarning
from nbops.kernels.gpu_foreach import copy
from nbops.runtime.graphs import Replayer


class Doubler:
    """Counts the calls that Python makes. A replay makes none."""

    def __init__(self):
        self.calls = 0

    def __call__(self, arrays, sizes):
        self.calls += 1
        return [(arrays[0] + 1) * 2 - 2]


def test_a_replay_sees_new_inputs_and_spares_earlier_results(gpu):
    double = Doubler()
    replayer = Replayer(gpu, double, 10, copy)
    inputs = [gpu.xp.full(size, k, float) for k, size in enumerate((3, 3, 3, 4, 3, 3))]
    results = [replayer([x], {})[0] for x in inputs]
    assert [y.tolist() for y in results] == [(2 * x).tolist() for x in inputs]
    assert double.calls == 2 + 2  # each size once, then a rehearsal and the capture


def test_one_launch_is_not_worth_a_graph(gpu):
    double = Doubler()
    replayer = Replayer(gpu, double, 1, copy)
    assert [replayer([gpu.xp.ones(1)], {})[0].item() for _ in range(4)] == [2] * 4
    assert double.calls == 4


def test_a_failed_capture_warns_once_and_runs_directly(gpu):
    def waits(arrays, sizes):
        gpu.synchronize()
        return [arrays[0] * 2]

    replayer = Replayer(gpu, waits, 10, copy)
    with pytest.warns(NbopsWarning, match="without a CUDA graph") as caught:
        assert [replayer([gpu.xp.ones(1)], {})[0].item() for _ in range(4)] == [2] * 4
    assert len(caught) == 1
    assert not gpu.xp.cuda.get_current_stream().is_capturing()


def test_many_arrays_are_copied_in_and_out_together(gpu, machine):
    def doubled(arrays, sizes):
        return [x * 2 for x in arrays]

    replayer = Replayer(gpu, doubled, 100, copy)
    rng = np.random.default_rng(0)
    for _ in range(3):
        floats = [rng.standard_normal((size, 3), np.float32).T for size in range(1, 9)]
        given = [*floats, floats[0][:, :0], np.arange(3)]
        arrays = list(map(gpu.asarray, given))
        arrays[3], given[3] = arrays[3][::2], given[3][::2]
        gpu.synchronize()
        machine.launches.clear()
        for found, x in zip(replayer(arrays, {}), given, strict=True):
            np.testing.assert_array_equal(gpu.to_numpy(found), 2 * x, strict=True)
    assert machine.launches.count("convert_each") == 2
