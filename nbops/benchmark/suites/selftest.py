"""Run all of a GPU's self-tests afresh. A kernel call runs only those that it needs, once."""

import functools
from collections.abc import Iterator

from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.results import Row
from nbops.runtime.devices.gpu import GpuDevice


def cases(settings: Settings) -> Iterator[Case]:
    """Known-answer checks of each main loop"""
    device = settings.device
    if not isinstance(device, GpuDevice):
        return
    from nbops.kernels.search import self_test  # which loads Numba

    def run(check: self_test.Check) -> Row:
        if not settings.timed:  # a dry run, which only asks for the kernels
            return Row(facts={"steps": check.plan(device.spec)[0].steps})
        failure = self_test.run(device, check)
        return Row(facts={"loop": check.config.loop}, failures=[failure] if failure else [])

    capability = device.spec.capability
    for loop in ["wgmma"] * (capability == 90) + ["mma"] * (capability >= 80) + ["fma"]:
        for check in self_test.checks(loop):
            yield Case(f"{loop}: {check.name}", functools.partial(run, check))
