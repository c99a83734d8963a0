"""Replaying launches from CuPy's graphs."""

import pytest

from nbops.errors import NbopsWarning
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
    replayer = Replayer(gpu, double, launches=10)
    inputs = [gpu.xp.full(size, k, float) for k, size in enumerate((3, 3, 3, 4, 3, 3))]
    results = [replayer([x], {})[0] for x in inputs]
    assert [y.tolist() for y in results] == [(2 * x).tolist() for x in inputs]
    assert double.calls == 2 + 2  # each size once, then a rehearsal and the capture


def test_one_launch_is_not_worth_a_graph(gpu):
    double = Doubler()
    replayer = Replayer(gpu, double, launches=1)
    assert [replayer([gpu.xp.ones(1)], {})[0].item() for _ in range(4)] == [2] * 4
    assert double.calls == 4


def test_a_failed_capture_warns_once_and_runs_directly(gpu):
    def waits(arrays, sizes):
        gpu.synchronize()
        return [arrays[0] * 2]

    replayer = Replayer(gpu, waits, launches=10)
    with pytest.warns(NbopsWarning, match="without a CUDA graph") as caught:
        assert [replayer([gpu.xp.ones(1)], {})[0].item() for _ in range(4)] == [2] * 4
    assert len(caught) == 1
    assert not gpu.xp.cuda.get_current_stream().is_capturing()
