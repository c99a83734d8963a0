"""``nbops.autotune``: choose the keyword arguments of a user's function by timing them."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from nbops import flags
from nbops.errors import NbopsWarning
from nbops.runtime.cache.fingerprint import fingerprint
from nbops.runtime.cache.store import digest
from nbops.runtime.cpu import threads
from nbops.runtime.devices import CPU, Device
from nbops.runtime.toolchain.compiler import installed_versions
from nbops.tuning.results import Key, Result, Settings, name_of
from nbops.tuning.search import SearchFailed, search, timer_for
from nbops.user_kernels import placement
from nbops.user_kernels.trials import CallArguments, FunctionTask

Function = Callable[..., Any]
Candidates = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]]

_MOST_CANDIDATES = 4096


class _Options(NamedTuple):
    key: Function | None
    reference: Function | None
    rtol: float | None
    device: str | None


class TunedFunction:
    """A function under ``nbops.autotune``. Call it without the tuned keywords."""

    __name__: str
    __wrapped__: Function

    def __init__(self, function: Function, candidates: list[Settings], options: _Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._candidates = {name_of(settings): settings for settings in candidates}
        self._keywords = {keyword for settings in candidates for keyword in settings}
        self._options = options
        self._chosen: dict[Any, tuple[Settings, Result]] = {}

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if named := self._keywords.intersection(keywords):
            if not any(settings.keys() <= named for settings in self._candidates.values()):
                raise TypeError(f"pass {self.__name__} all of {sorted(self._keywords)}, or none")
            return self.__wrapped__(*args, **keywords)
        device, settings, _ = self._choose(args, keywords)
        with device.activate():
            return self.__wrapped__(*args, **keywords, **settings)

    def best(self, /, *args: Any, **keywords: Any) -> Settings:
        """The candidate that a call with these arguments uses."""
        return dict(self._choose(args, keywords)[1])

    def report(self, /, *args: Any, **keywords: Any) -> str:
        """A table of how each candidate fared on these arguments."""
        from tabulate import tabulate

        device, chosen, result = self._choose(args, keywords)
        rows = []
        for settings in self._candidates.values():
            trial = result.get(settings)
            verdict = "not tried" if trial is None else (trial.failure or "right").splitlines()[0]
            time = f"{1e3 * trial.seconds:.4g}" if trial and trial.seconds else ""
            rows.append([_spelled(settings), time, verdict + ", chosen" * (settings is chosen)])
        timed = "" if result.measured else ", where nothing is timed"
        table = tabulate(rows, ["candidate", "time ms", "result"], disable_numparse=True)
        return f"{self.__name__} on {device.name}{timed}\n{table}"

    @functools.cached_property
    def _version(self) -> str:
        judge = self._options.reference and fingerprint(self._options.reference)
        code = fingerprint(self.__wrapped__), installed_versions()
        return digest([code, [*self._candidates], judge, self._options.rtol])

    def _choose(self, args: tuple[Any, ...], keywords: Any) -> tuple[Device, Settings, Result]:
        call = CallArguments(args, keywords)
        device = placement.device_for(self._options.device, call.homes)
        own_key = self._options.key
        problem = call.description() if own_key is None else repr(own_key(*args, **keywords))
        if (device, problem) not in self._chosen:
            with placement.stream_of_arguments(call.given):
                result = self._search(call, device, f"{self.__name__}({problem})")
            assert result.best is not None
            self._chosen[device, problem] = self._candidates[name_of(result.best.settings)], result
        return device, *self._chosen[device, problem]

    def _search(self, call: CallArguments, device: Device, problem: str) -> Result:
        key = Key(problem, _hardware(device), self._version)
        candidates, options = list(self._candidates.values()), self._options
        task = FunctionTask(
            key, device, self.__wrapped__, call, candidates, options.reference, options.rtol
        )
        budget, timer = flags.value("search_budget"), timer_for(device)
        try:
            result = search(task, budget, timer, check_all=True)
        except SearchFailed as failure:
            raise failure from task.first_error
        if task.first_error is not None:
            warnings.warn(_rejections(problem, result), NbopsWarning, stacklevel=4)
        return result


def _hardware(device: Any) -> str:
    if device is CPU:
        from llvmlite.binding import get_host_cpu_name

        return f"cpu {get_host_cpu_name()} {threads.count()} threads"
    return f"{device.spec.name} {device.spec.arch}" if device.is_hardware else device.name


def _spelled(settings: Settings) -> str:
    return ", ".join(f"{keyword}={value!r}" for keyword, value in settings.items())


def _rejections(problem: str, result: Result) -> str:
    failed = [trial for trial in result.trials.values() if trial.failure is not None]
    lines = [f"{_spelled(trial.settings)}: {trial.failure}" for trial in failed[:5]]
    return "\n".join([f"{len(failed)} of the candidates for {problem} failed", *lines])


def _listed(candidates: Candidates) -> list[Settings]:
    if isinstance(candidates, Mapping):
        for keyword, values in candidates.items():
            if isinstance(values, str) or not isinstance(values, Sequence):
                raise TypeError(f"autotune: give a list of values for {keyword}, got {values!r}")
        _require_few(math.prod(map(len, candidates.values())))
        choices = itertools.product(*candidates.values())
        listed = [dict(zip(candidates, choice, strict=True)) for choice in choices]
    elif isinstance(candidates, Sequence) and all(isinstance(c, Mapping) for c in candidates):
        _require_few(len(candidates))
        listed = [dict(settings) for settings in candidates]
    else:
        raise TypeError(f"autotune takes a dict of lists or a list of dicts, got {candidates!r}")
    try:
        digest(listed)
    except TypeError as error:
        raise TypeError(f"autotune stores its candidates as JSON: {error}") from None
    return listed


def _require_few(count: int) -> None:
    if not 1 <= count <= _MOST_CANDIDATES:
        raise ValueError(f"autotune takes 1 to {_MOST_CANDIDATES} candidates, got {count}")


def autotune(
    candidates: Candidates,
    *,
    key: Function | None = None,
    reference: Function | None = None,
    rtol: float | None = None,
    device: str | None = None,
) -> Callable[[Function], TunedFunction]:
    """Decorate a function that launches kernels, to choose some of its keywords by search.

    ``candidates`` is a dict of lists, for every combination, or a list of dicts. Each is run on
    copies of the arguments, and must agree with ``reference(*args)``, or else with the first that
    runs. A GPU times those that do; the emulator takes the first. The choice is stored under the
    arrays' shapes and types and the other arguments but floats, or under ``key(*args)``.
    """
    listed, options = _listed(candidates), _Options(key, reference, rtol, device)
    return lambda function: TunedFunction(function, listed, options)
