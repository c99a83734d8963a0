"""Checking every candidate of a task where none can be timed."""

from nbops.tuning import results
from nbops.tuning.results import Result
from nbops.tuning.search import Task, _Search


def check_all(task: Task, budget: float) -> Result:
    """Like ``search`` without a timer, but it goes on after one has passed, within the budget."""
    result = results.load(task.key)
    if result.finished and result.best is not None:
        return result
    if result.finished:
        result = Result()
        results.save(task.key, result, replace=True)
    with task.device.activate():
        task.set_up()
        _FullCheck(task, result, budget, None).run()
    return result


class _FullCheck(_Search):
    def check_until_one_passes(self) -> None:
        for settings in self.candidates:
            if self.result.best is not None and self.seconds_left(1) <= 0:
                return
            if self.result.get(settings) is None:
                self.attempt(settings, repeats=0)
