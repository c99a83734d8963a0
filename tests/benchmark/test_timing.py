import numpy as np
import pytest

import nbops
from nbops.benchmark import measure, table
from nbops.errors import DeviceError
from nbops.runtime.timer import Timing


def test_each_contender_and_each_of_its_calls_is_run():
    ran = set()
    contenders = {"one": lambda: ran.add(0), "two": [lambda: ran.add(1), lambda: ran.add(2)]}
    timings = measure("cpu", contenders, repeats=2)
    assert (list(timings), ran) == (["one", "two"], {0, 1, 2})
    assert all(timing.seconds > 0 for timing in timings.values())


def test_the_table_has_rates_and_speeds():
    timings = {"peer": Timing(4e-3, 0.1), "mine": Timing(1e-3, 0.02)}
    heading, _, peer, mine, method = table(timings, bytes=8_000_000).splitlines()
    assert heading.split() == ["time", "ms", "spread", "GB/s", "speed"]
    assert peer.split() == ["peer", "4.00", "10%", "2.00", "1.00x"]
    assert mine.split() == ["mine", "1.00", "2%", "8.00", "4.00x"]
    assert method == "Timed by wall clock."


@pytest.mark.parametrize("named", ["cpu", "emulator"])
def test_a_kernel_on_the_emulator_is_never_timed(named):
    @nbops.kernel(device="emulator")
    def clear(x):
        x[0] = 0

    with pytest.raises(DeviceError, match="emulator"):
        measure(named, {"mine": lambda: clear[1, 1](np.ones(1))})
