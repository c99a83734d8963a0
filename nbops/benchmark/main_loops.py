"""Count which main loops (wgmma, mma, fma) some launches ran, from their PTX."""

from collections import Counter
from collections.abc import Iterable

from nbops.runtime.profiling import LaunchRecord

KINDS = ("wgmma", "mma", "fma", "TMA")  # TMA counts the wgmma launches that use it
_TILED = ("gemm", "conv2d", "conv2d_dgrad", "conv2d_wgrad")


def count(launches: Iterable[LaunchRecord]) -> Counter[str]:
    found: Counter[str] = Counter()
    for ptx in (launch.ptx for launch in launches if launch.name in _TILED):
        if ptx is not None:
            found["wgmma" if "wgmma." in ptx else "mma" if "mma.sync" in ptx else "fma"] += 1
            found["TMA"] += "cp.async.bulk.tensor" in ptx
    return +found


def describe(launches: Iterable[LaunchRecord]) -> str:
    return " ".join(filter(count(launches).get, KINDS))
