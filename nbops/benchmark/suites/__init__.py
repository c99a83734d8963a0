"""The benchmark suites by name, with their inputs and float64 references.

Each is a module with ``cases(settings) -> Iterable[Case]``, whose docstring is its table's title.
``make gpu-check`` runs all of them, in this order.
"""

import importlib
from typing import NamedTuple

from nbops.benchmark.cases import Cases


class Suite(NamedTuple):
    """A suite's module, which is imported on first use, as some load Numba or SymPy."""

    module: str
    is_default: bool  # whether ``nbops bench`` runs it unasked
    seconds_per_case: float = 120  # after which gpu-check takes a case for hung

    @property
    def cases(self) -> Cases:
        return importlib.import_module(self.module).cases


SUITES = {
    "selftest": Suite(f"{__name__}.selftest", is_default=False),
    "limits": Suite(f"{__name__}.limits", is_default=True),
    "gemm": Suite(f"{__name__}.gemm", is_default=True),
    "fused": Suite(f"{__name__}.fused", is_default=True),
    # With no core to spare, its one case compiles some 200 kernels.
    "resnet50": Suite(f"{__name__}.resnet50", is_default=False, seconds_per_case=900),
    "loops": Suite(f"{__name__}.loops", is_default=False),
    "float8": Suite(f"{__name__}.float8", is_default=False),
    "conv": Suite(f"{__name__}.conv", is_default=False),
    "compiled": Suite(f"{__name__}.compiled", is_default=False, seconds_per_case=240),
    "tuning": Suite(f"{__name__}.tuning", is_default=False),
}
