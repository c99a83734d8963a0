"""The suites by name. Each is a module with ``cases(settings) -> Iterable[Case]``.

The first line of its docstring heads its table. ``make gpu-check`` runs all of them, in this order.
"""

from typing import NamedTuple


class Suite(NamedTuple):
    module: str
    is_default: bool  # whether ``nbops bench`` runs it unasked
    weight: int  # its share of gpu-check's time


SUITES = {
    "limits": Suite(f"{__name__}.limits", is_default=True, weight=2),
    "loops": Suite(f"{__name__}.loops", is_default=False, weight=3),
    "gemm": Suite(f"{__name__}.gemm", is_default=True, weight=4),
    "fused": Suite(f"{__name__}.fused", is_default=True, weight=10),
    "conv": Suite(f"{__name__}.conv", is_default=False, weight=6),
    "resnet50": Suite(f"{__name__}.resnet50", is_default=False, weight=14),
    "compiled": Suite(f"{__name__}.compiled", is_default=False, weight=6),
    "tuning": Suite(f"{__name__}.tuning", is_default=False, weight=14),
}
