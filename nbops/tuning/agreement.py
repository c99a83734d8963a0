"""Whether two computations of one result agree, up to the rounding of its type."""

import numpy as np

from nbops.dtypes import element_type, is_float


def disagreement(
    found: np.ndarray, expected: np.ndarray, rtol: float | None = None, atol: float = 0
) -> str | None:
    """How ``found`` is wrong, or None. Integers must be equal.

    An element may be off by ``atol``, plus ``rtol`` times its own and the typical size together.
    """
    if found.shape != expected.shape:
        return f"has shape {found.shape}, not {expected.shape}"
    real = found.real.dtype
    if is_float(real):
        usual = element_type(real).tolerance.elementwise
        wrong = _far_apart(found, expected, usual if rtol is None else rtol, atol)
    else:
        wrong = found != expected
    if not wrong.any():
        return None
    first = first_index(wrong)
    return (
        f"is wrong at {np.count_nonzero(wrong)} of {wrong.size} elements; "
        f"at index {first} it is {found[first]!s}, not {expected[first]!s}"
    )


def first_index(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(mask), mask.shape)))


def _far_apart(found: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> np.ndarray:
    wide = np.complex128 if "c" in (found.dtype.kind, expected.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        same = found == expected.astype(found.dtype)  # even where that overflows or underflows
        ours, theirs = found.astype(wide), expected.astype(wide)
        sizes = np.abs(np.where(np.isfinite(theirs), theirs, 0))
        typical = sizes.sum() / max(np.count_nonzero(sizes), 1)
        close = np.abs(ours - theirs) <= atol + rtol * (sizes + typical)
    return ~(same | close | (np.isnan(ours) & np.isnan(theirs)))
