"""Guards: checks that a traced function would still read the same Tensors, numbers and code.

A captured Tensor is an input, so changing it in place needs no new trace. All else that the
function reads is fixed in the trace, so each link on the way to it is watched.
"""

import functools
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from nbops.autodiff.tensor import Tensor
from nbops.autodiff.tracing import Assumption
from nbops.compiler.links import MISSING, NUMBERS, Link, Survey
from nbops.errors import NbopsWarning


class Guards:
    """Records what ``roots``, a function and its fixed arguments, refer to before tracing."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots
        self._survey = Survey()
        self._before = self._survey.links_from(roots)

    def after_trace(self, captured: Collection[Tensor]) -> Assumption:
        """Return the check that a later call would find what the trace found."""
        survey, inputs = self._survey, set(map(id, captured))
        after = survey.links_from(self._roots)
        if not all(map(survey.has_reached, captured)):
            survey.reads_any_attribute = True  # it took a way that its code does not show
            after = survey.links_from([*self._roots, *captured])
        if survey.is_cut_short:
            message = "a traced function reaches too many objects for a change in each to be seen"
            warnings.warn(f"{message}; pass what it needs as arguments", NbopsWarning, stacklevel=5)

        watched = []
        for key, link in after.items():
            before = self._before.get(key, link)
            was_unset = before.value is None or before.value is MISSING
            if isinstance(before.value, NUMBERS):  # one that the function steps is new each time
                watched.append(before)
            elif was_unset or id(link.value) in inputs or _hold([before]):
                watched.append(link)  # the rest are the function's own working space
        return functools.partial(_hold, watched)


def _hold(links: Sequence[Link]) -> bool:
    try:
        for read, then, is_same in links:
            if (now := read()) is not then and not is_same(now, then):
                return False
    except (LookupError, ValueError):  # an item or a variable has gone
        return False
    return True
