"""Trying a user's function with one candidate after another, on copies of its arguments."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbops.ir import trees
from nbops.runtime.arrays import FILL_BYTE, as_array, as_kind_of, home_of, is_array
from nbops.runtime.devices import CPU, Device, device_of
from nbops.runtime.profiling import list_launches
from nbops.runtime.timer import Calls
from nbops.tuning.agreement import disagreement
from nbops.tuning.results import Key, Settings, name_of
from nbops.tuning.search import Rejected, Task
from nbops.user_kernels.mirror import Mirror

Function = Callable[..., Any]
Outcome = dict[str, np.ndarray]  # a call's results, and its array arguments afterwards


class CallArguments:
    """A call's arguments, with the arrays picked out of any lists, tuples and dicts."""

    def __init__(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._nest = args, keywords
        self.given, self._tree = trees.flatten(self._nest, is_array)
        self.arrays = [as_array(given, "an argument") for given in self.given]
        self.homes = set(map(home_of, self.given, self.arrays))

    def description(self) -> str:
        """The default tuning key. Floats and the arrays' contents are left out."""
        leaves, tree = trees.flatten(self._nest, lambda leaf: is_array(leaf) or _is_float(leaf))
        arrays = iter(self.arrays)
        words = [_Word("float" if _is_float(leaf) else _spelled(next(arrays))) for leaf in leaves]
        args, keywords = tree.build(words)
        named = (f"{name}={value!r}" for name, value in sorted(keywords.items()))
        return ", ".join([*map(repr, args), *named])

    def on_copies(self, function: Function) -> tuple[Callable[[], Any], list[Any]]:
        """``function`` bound to fresh copies of the arrays, and those copies."""
        copies = list(self.arrays)
        for home in set(map(device_of, self.arrays)):
            places = [place for place, array in enumerate(copies) if device_of(array) is home]
            mirror = Mirror([self.arrays[place] for place in places], home)
            for place, copy in zip(places, mirror.arrays, strict=True):
                copies[place] = copy
        args, keywords = self._tree.build(map(as_kind_of, self.given, copies))
        return functools.partial(function, *args, **keywords), copies


class _Word(str):
    def __repr__(self) -> str:
        return str(self)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating)


def _spelled(array: Any) -> str:
    strides = "" if array.flags.c_contiguous else f" strides {array.strides}"
    return f"{array.dtype}{list(array.shape)}{strides}"


class FunctionTask(Task):
    def __init__(
        self,
        key: Key,
        device: Device,
        function: Function,
        call: CallArguments,
        candidates: list[Settings],
        reference: Function | None,
        rtol: float | None,
    ) -> None:
        self.key, self.device = key, device
        self._function, self._call, self._candidates = function, call, candidates
        self._reference, self._rtol = reference, rtol
        self._expected: Outcome | None = None
        self.first_error: Exception | None = None

    def candidates(self) -> Sequence[Settings]:
        return self._candidates

    def set_up(self) -> None:
        if self._reference is not None:
            self._expected = self._outcome(self._reference)

    def check(self, settings: Settings) -> None:
        try:
            self._compare(settings)
        except Exception as error:
            self.first_error = self.first_error or error
            raise

    def calls(self, settings: Settings) -> Calls:
        return [self._call.on_copies(self._with(settings))[0]]

    def _with(self, settings: Settings) -> Function:
        """Stored settings have been through JSON, which turns a tuple into a list."""
        own = next(each for each in self._candidates if name_of(each) == name_of(settings))
        return functools.partial(self._function, **own)

    def _compare(self, settings: Settings) -> None:
        found = self._outcome(self._with(settings), self.device)
        expected = self._expected = self._expected or self._first_outcome(settings, found)
        if found.keys() != expected.keys():
            raise Rejected(f"it gives {list(found)}, not {list(expected)}")
        for name, array in found.items():
            if wrong := disagreement(array, expected[name], self._rtol):
                raise Rejected(f"{name} {wrong}")

    def _first_outcome(self, settings: Settings, found: Outcome) -> Outcome:
        """That of the first candidate that runs, even in a search that resumes further on."""
        for earlier in self._candidates:
            if name_of(earlier) == name_of(settings):
                break
            with contextlib.suppress(Exception):
                return self._outcome(self._with(earlier), self.device)
        return found

    def _outcome(self, function: Function, must_run_on: Device | None = None) -> Outcome:
        run, copies = self._call.on_copies(function)

        def run_alone() -> tuple[Any, set[str]]:
            FILL_BYTE.set(0xFF)  # or a recycled buffer could hold the last candidate's answer
            with self.device.activate(), list_launches() as launched:
                return run(), {launch.device for launch in launched.launches}

        returned, devices = contextvars.Context().run(run_alone)  # in no caller's profile
        if must_run_on is not None and (others := devices - {must_run_on.name, "cpu"}):
            raise Rejected(f"it ran on {others.pop()}: pass autotune that device")
        leaves, tree = trees.flatten(returned, lambda leaf: is_array(leaf) or np.isscalar(leaf))
        named = {f"result{path}": leaf for path, leaf in zip(tree.paths(), leaves, strict=True)}
        named |= {f"array argument {place}": copy for place, copy in enumerate(copies)}
        return {name: _on_host(value, name) for name, value in named.items()}


def _on_host(value: Any, name: str) -> np.ndarray:
    return np.array(CPU.to_numpy(as_array(value, name)) if is_array(value) else value)
