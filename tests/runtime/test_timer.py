"""The timer, on clocks that the tests advance: nothing here depends on real time."""

import itertools
from types import SimpleNamespace

import pytest

from nbops.errors import DeviceError
from nbops.runtime import timer
from nbops.runtime.devices import Device


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, log=[], sleep=lambda _: None, process_time=lambda: 0.0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(timer, "time", clock)
    return clock


def taking(clock, *seconds, name=""):
    durations = itertools.cycle(seconds)

    def call():
        clock.log.append(name)
        clock.now += next(durations)

    return call


def test_the_median_leaves_out_the_warm_up_and_an_outlier(clock):
    timing = timer.measure("cpu", [taking(clock, 60, 2, 1, 2, 50, 3, 2)], repeats=5)
    assert timing == (2, 0.5, "wall clock")


def test_short_calls_are_batched_and_rotate(clock):
    timing = timer.measure("cpu", [taking(clock, 1e-4, name=name) for name in "abc"], repeats=3)
    assert timing.seconds == pytest.approx(1e-4)
    assert len(clock.log) > 60
    assert "".join(clock.log) in "abc" * 100


def test_contenders_take_turns_at_going_first(clock):
    contenders = {"a": [taking(clock, 1, name="a")], "b": [taking(clock, 3, name="b")]}
    timings = timer.measure_interleaved("cpu", contenders, repeats=3)
    assert (timings["a"].seconds, timings["b"].seconds) == (1, 3)
    assert "".join(clock.log).endswith("abbaab")


def test_the_emulator_is_refused():
    with pytest.raises(DeviceError, match="no speed"):
        timer.measure("emulator", [print], repeats=1)


@pytest.mark.parametrize("calls, repeats, words", [([], 1, "one call"), ([print], 0, "repeats")])
def test_nothing_to_time_is_refused(calls, repeats, words):
    with pytest.raises(ValueError, match=words):
        timer.measure("cpu", calls, repeats=repeats)


@pytest.fixture(autouse=True)
def streams_of_the_fake(monkeypatch):
    monkeypatch.setattr(timer, "on_stream", lambda stream: stream)


class FakeGpu(Device):
    """CuPy's streams, events and graphs, over a clock that a launch advances."""

    OVERHEAD = 20e-6  # of a launch from Python

    def __init__(self):
        super().__init__("cuda:0")
        self.now, self.capturing, self.is_current = 0.0, None, False
        cuda = SimpleNamespace(
            Stream=lambda non_blocking: self,
            Event=self._event,
            get_elapsed_time=lambda start, end: 1e3 * (end.time - start.time),
            runtime=SimpleNamespace(deviceSynchronize=self.wait),
        )
        self.xp = SimpleNamespace(cuda=cuda)

    def __enter__(self):
        self.is_current = True
        return self

    def __exit__(self, *_):
        self.is_current = False

    def launch(self, seconds):
        assert self.is_current
        if self.capturing is None:
            self.now += seconds + self.OVERHEAD
        else:
            self.capturing.append(seconds)

    def wait(self):
        if self.capturing is not None:
            raise RuntimeError("not permitted when the stream is capturing")

    def begin_capture(self):
        self.capturing = []

    def end_capture(self):
        seconds, self.capturing = sum(self.capturing), None
        return SimpleNamespace(launch=lambda: setattr(self, "now", self.now + seconds))

    def _event(self):
        event = SimpleNamespace(synchronize=self.wait)
        event.record = lambda: setattr(event, "time", self.now)
        return event


@pytest.mark.parametrize(
    "capture, seconds, method", [(True, 5e-6, "graph replay"), (False, 25e-6, "device events")]
)
def test_a_graph_leaves_out_the_launch_overhead(capture, seconds, method):
    gpu = FakeGpu()
    timing = timer.measure(gpu, [lambda: gpu.launch(5e-6)] * 3, repeats=3, capture=capture)
    assert (timing.seconds, timing.method) == (pytest.approx(seconds), method)
    assert not gpu.is_current


def test_if_one_contender_cannot_be_captured_none_is():
    gpu = FakeGpu()
    contenders = {
        "quiet": [lambda: gpu.launch(5e-6)],
        "waits": [lambda: (gpu.launch(1), gpu.wait())],
    }
    timings = timer.measure_interleaved(gpu, contenders, repeats=3)
    assert {timing.method for timing in timings.values()} == {"device events"}
    assert timings["quiet"].seconds == pytest.approx(25e-6)


def test_a_call_that_fails_leaves_no_capture_open():
    gpu = FakeGpu()

    def call():
        gpu.launch(1)
        if gpu.capturing:
            raise KeyError

    with pytest.raises(KeyError):
        timer.measure(gpu, [call], repeats=1)
    assert gpu.capturing is None
    assert not gpu.is_current
