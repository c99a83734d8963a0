"""The search: check each candidate, time it briefly, then time the better half for longer.

A candidate always takes turns with the default, and only their ratio counts, so a passing load
favours neither. The leader must then beat the default once more, by more than the noise.
"""

import abc
import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import cast

from tqdm import tqdm

from nbops.errors import NbopsError
from nbops.runtime.devices import Device
from nbops.runtime.devices.gpu import GpuDevice
from nbops.runtime.timer import Calls, Timing, measure_interleaved
from nbops.tuning import results, workers
from nbops.tuning.results import Key, Result, Settings, Trial

Timer = Callable[[Sequence[Calls], int], Sequence[Timing]]  # in turns, for so many repeats

_FIRST_REPEATS = 3
_MOST_REPEATS = 48
_FEWEST_FINAL_REPEATS = 9
_LEAST_GAIN = 0.01
_MOST_UNTIMED_CHECKS = 8
# Shares of the budget, from its start. The rest is for the final.
_CANDIDATES_UNTIL = 0.6
_VARIANTS_UNTIL = 0.7
_HALVING_UNTIL = 0.9


class Rejected(NbopsError):
    """A candidate is wrong, or not worth timing."""


class SearchFailed(NbopsError, RuntimeError):
    """No candidate passed its check."""


class Task(abc.ABC):
    """One thing to tune. It runs on scratch data of its own, never on a caller's."""

    key: Key
    device: Device

    @abc.abstractmethod
    def candidates(self) -> Sequence[Settings]:
        """The most promising first. The first is what runs without a search."""

    @abc.abstractmethod
    def check(self, settings: Settings) -> None:
        """Run a candidate once, and raise if its result is wrong."""

    @abc.abstractmethod
    def calls(self, settings: Settings) -> Calls:
        """What to time. They are dropped once timed, with any workspace that they hold."""

    def set_up(self) -> None:  # noqa: B027
        """Make the scratch data and the reference."""

    def compile_job(self, settings: Settings) -> workers.Job | None:
        return None

    def variants(self, settings: Settings) -> Iterable[Settings]:
        """Small changes that are worth trying on the fastest candidate alone."""
        return ()


def timer_for(device: Device) -> Timer | None:
    """The timer of a device's trials; None for the emulator, whose time is no speed."""
    if isinstance(device, GpuDevice) and not device.is_hardware:
        return None

    def timer(rivals: Sequence[Calls], repeats: int) -> list[Timing]:
        return list(measure_interleaved(device, dict(enumerate(rivals)), repeats=repeats).values())

    return timer


def search(
    task: Task, budget: float, timer: Timer | None, *, afresh: bool = False, check_all: bool = False
) -> Result:
    """The stored result, completed if need be within about ``budget`` seconds.

    Without a timer, the result is the first candidate that passes its check; ``check_all`` checks
    the others too. The budget starts once one candidate has been timed, as the caller would have
    had to compile that much anyway.
    """
    result = Result() if afresh else results.load(task.key)
    if result.finished and (result.measured if timer else result.best):
        return result
    if afresh or (result.finished and result.best is None):
        result = Result()
        results.save(task.key, result, replace=True)
    result.finished = False
    with task.device.activate():
        task.set_up()
        _Search(task, result, budget, timer).run(check_all)
    return result


class _Search:
    def __init__(self, task: Task, result: Result, budget: float, timer: Timer | None) -> None:
        self.task = task
        self.result = result
        self.budget = budget
        self.timer = timer
        self.candidates = task.candidates()
        self.started = time.monotonic()

    def run(self, check_all: bool) -> None:
        if self.timer is None:
            self.check(check_all)
        else:
            # Shown only on a terminal.
            with tqdm(desc=self.task.key.problem, unit="trial", leave=False, disable=None) as bar:
                self.bar = bar
                self.admit(self.candidates, _CANDIDATES_UNTIL)
                if leader := self.result.measured:
                    self.admit(list(self.task.variants(leader.settings)), _VARIANTS_UNTIL)
                self.halve()
                self.hold_final(self.timer)
        self.result.finished = True
        results.save(self.task.key, self.result)
        if self.result.best is None:
            reasons = [f"{name}: {trial.failure}" for name, trial in self.result.trials.items()]
            raise SearchFailed(
                "\n  ".join([f"no candidate works for {self.task.key.problem}", *reasons[:5]])
            )

    def seconds_left(self, share: float) -> float:
        return self.started + share * self.budget - time.monotonic()

    def check(self, every: bool) -> None:
        for settings in self.candidates[: None if every else _MOST_UNTIMED_CHECKS]:
            if self.result.best is not None and not (every and self.seconds_left(1) > 0):
                return
            if self.result.get(settings) is None:
                self.attempt(settings, repeats=0)

    def admit(self, candidates: Sequence[Settings], share: float) -> None:
        """Check and time those not yet tried, in order, while workers compile the later ones."""
        waiting = [settings for settings in candidates if not self.is_tried(settings)]
        self.bar.total = self.bar.n + len(waiting)
        with workers.pool() as pool:
            wanted = list(map(self.task.compile_job, waiting))
            if wanted and not self.result.measured:
                wanted[0] = None  # quicker to compile here than to wait for a worker to start
            jobs = [job and pool.submit(job) for job in wanted]
            try:
                for settings, job in zip(waiting, jobs, strict=True):
                    limit = self.seconds_left(share) if self.result.measured else None
                    if limit is not None and limit <= 0:
                        break
                    if job is None or futures.wait([job], limit).done:
                        self.attempt(settings, _FIRST_REPEATS)
                        self.bar.update()
                    if limit is None:
                        self.started = time.monotonic()
            finally:
                for job in filter(None, jobs):
                    job.cancel()

    def is_tried(self, settings: Settings) -> bool:
        trial = self.result.get(settings)
        return trial is not None and (trial.failure is not None or trial.seconds is not None)

    def halve(self) -> None:
        count, repeats = len(self.standings()), _FIRST_REPEATS
        while count > 1 and repeats < _MOST_REPEATS:
            count, repeats = math.ceil(count / 2), 2 * repeats
            field = self.standings()[: max(count, 2)]
            self.bar.total = self.bar.n + len(field)
            for trial in field:
                if self.seconds_left(_HALVING_UNTIL) <= 0:
                    return
                if (
                    self.result.get(trial.settings) is not self.default()
                    and trial.repeats < repeats
                ):
                    self.attempt(trial.settings, repeats)
                self.bar.update()

    def hold_final(self, timer: Timer) -> None:
        """The least of many noisy times flatters the leader, so it is timed afresh."""
        leader, default = self.result.measured, self.default()
        if leader is None or default is None or leader is default:
            return
        repeats = max(leader.repeats + 1, _FEWEST_FINAL_REPEATS)
        ours, usual = timer([self.task.calls(x.settings) for x in (leader, default)], repeats)
        self.result.add(Trial(default.settings, usual.seconds, repeats))
        # An interquartile range over the root of the count is about a median's standard error.
        noise = 2 * math.hypot(ours.spread, usual.spread) / math.sqrt(repeats)
        if ours.seconds * (1 + _LEAST_GAIN + noise) < usual.seconds:
            self.result.add(Trial(leader.settings, ours.seconds, repeats))

    def default(self) -> Trial | None:
        """The trial of the first candidate that could be timed."""
        trials = filter(None, map(self.result.get, self.candidates))
        return next((trial for trial in trials if trial.seconds is not None), None)

    def seconds_of(self, timer: Timer, settings: Settings, repeats: int) -> float:
        """On the scale of the default's own time, which gets the same standing."""
        default = self.default()
        if default is None:
            return timer([self.task.calls(settings)], repeats)[0].seconds
        ours, usual = timer([self.task.calls(x) for x in (settings, default.settings)], repeats)
        self.result.add(Trial(default.settings, default.seconds, repeats))
        return ours.seconds / usual.seconds * cast(float, default.seconds)

    def standings(self) -> list[Trial]:
        timed = [trial for trial in self.result.trials.values() if trial.seconds is not None]
        return sorted(timed, key=lambda trial: trial.standing)

    def attempt(self, settings: Settings, repeats: int) -> None:
        try:
            if repeats <= _FIRST_REPEATS:
                self.task.check(settings)
            seconds = self.seconds_of(self.timer, settings, repeats) if self.timer else None
            trial = Trial(settings, seconds, repeats)
        except Exception as error:  # whatever a compiler, a driver or a kernel can raise
            trial = Trial(settings, failure=f"{type(error).__name__}: {error}"[:500])
        self.result.add(trial)
        results.save(self.task.key, self.result)
        if trial.failure is not None:
            # A fault that ends the GPU's context raises here, and is not blamed on the others.
            self.task.device.synchronize()
