"""Plan the GPU kernels with no arrays and no device, and run a plan on the emulator."""

import numpy as np

import nbops
from nbops.kernels.cuda.host.plan import CompiledPlan
from nbops.kernels.search.gpu_trials import plan_of
from nbops.runtime.devices import get_device


def plan(request, spec, configs=None):
    """Plan a call, with the cost model's configs or those given by launch name."""
    return plan_of(request, spec, configs)[0]


def configs_of(plan):
    """The configs of a plan, with which a smaller problem runs the same kernels."""
    return {step.name: step.config for step in plan.steps}


def strided(random, view):
    span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
    memory = random.uniform(0.1, 1, span).astype(view.dtype)
    return np.ndarray(
        view.shape, view.dtype, memory, 0, [step * memory.itemsize for step in view.strides]
    )


def emulate(plan):
    """Run a plan on random data with every check on, and return each launch's report."""
    random = np.random.default_rng(0)
    arrays = [strided(random, view) for view in plan.inputs]
    with nbops.profile() as profile:
        CompiledPlan(get_device(f"emulator:{plan.spec.arch}"), plan, None)(arrays)
    return [launch.report for launch in profile.launches]
