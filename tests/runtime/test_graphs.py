"""The replayer's bookkeeping, on a stand-in for CuPy whose graphs are lists of NumPy calls."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

from nbops.errors import NbopsWarning
from nbops.runtime import graphs
from nbops.runtime.graphs import Replayer


@pytest.fixture(autouse=True)
def streams_of_the_fake(monkeypatch):
    monkeypatch.setattr(graphs, "on_stream", lambda stream: stream)


class FakeGpu:
    index = 0
    activate = contextlib.nullcontext

    def __init__(self):
        self.captured, self.replays = None, 0
        cuda = SimpleNamespace(
            get_current_stream=lambda index: self,
            Stream=lambda non_blocking: self,
            MemoryPool=lambda: SimpleNamespace(malloc=None),
            using_allocator=contextlib.nullcontext,
        )
        self.xp, self.ptr = SimpleNamespace(cuda=cuda, copyto=np.copyto), 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def is_capturing(self):
        return self.captured is not None

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        work, self.captured = self.captured, None

        def launch(stream):
            self.replays += 1
            for each in work:
                each()

        return SimpleNamespace(launch=launch)

    def double(self, arrays, sizes):
        result = np.full_like(arrays[0], np.nan)
        if self.is_capturing():
            self.captured.append(lambda: np.multiply(arrays[0], 2, out=result))
        else:
            np.multiply(arrays[0], 2, out=result)
        return [result]


def test_a_replay_sees_new_inputs_and_spares_earlier_results():
    gpu = FakeGpu()
    replayer = Replayer(gpu, gpu.double, launches=10)
    inputs = [np.full(size, k, float) for k, size in enumerate((3, 3, 3, 4, 3))]
    results = [replayer([x], {})[0] for x in inputs]
    assert [y.tolist() for y in results] == [(2 * x).tolist() for x in inputs]
    assert gpu.replays == 3


def test_one_launch_is_not_worth_a_graph():
    gpu = FakeGpu()
    replayer = Replayer(gpu, gpu.double, launches=1)
    assert [replayer([np.ones(1)], {})[0][0] for _ in range(3)] == [2, 2, 2]
    assert gpu.replays == 0


def test_a_failed_capture_warns_once_and_runs_directly():
    def waits(arrays, sizes):
        if gpu.is_capturing():
            raise RuntimeError("operation not permitted when stream is capturing")
        return gpu.double(arrays, sizes)

    gpu = FakeGpu()
    replayer = Replayer(gpu, waits, launches=10)
    with pytest.warns(NbopsWarning, match="without a CUDA graph") as caught:
        assert [replayer([np.ones(1)], {})[0][0] for _ in range(4)] == [2] * 4
    assert len(caught) == 1 and not gpu.is_capturing()
