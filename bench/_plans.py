"""Plan the GPU kernels with no arrays and no device, and run a plan on the emulator."""

from dataclasses import dataclass, replace

import numpy as np

import nbops
from nbops.kernels.cuda.host.plan import CompiledPlan
from nbops.kernels.search.gpu_trials import plan_of
from nbops.kernels.search.requests import ConvRequest
from nbops.runtime.devices import get_device


@dataclass(frozen=True)
class FusedBackward(ConvRequest):
    """A fused backward with the two options that tuning ignores, as they change no tile."""

    defer: bool = False
    add_stride: int = 1

    @property
    def problem(self):
        return replace(super().problem, defer=self.defer, grad_add_stride=(self.add_stride,) * 2)

    def arrays(self, make):
        def named(shape, dtype):  # the emulator counts an argument's bytes by its name
            view = make(shape, dtype)
            return replace(view, name=input_name(view))

        return super().arrays(named)


def input_name(view):
    return f"input {view.index}"


def backward_requests(layer):
    """The calls that ``passes.fuse_resunit`` makes for this layer's backward on a GPU."""
    # A 1x1 convolution forms its batch norm's input gradient as it loads. The last has none fused.
    pending = layer.geometry.r == 1 and layer.name != "layer4.2.conv3"
    requests = layer.backward_requests("float16", pending)
    if not layer.mode:
        return requests
    defer, halves = not layer.name.endswith("conv3"), layer.name.endswith(".0.conv1")
    return [FusedBackward(**vars(requests[0]), defer=defer, add_stride=1 + halves)]


def plan(request, spec, configs=None):
    """Plan a call, with the cost model's configs or those given by launch name."""
    return plan_of(request, spec, configs)[0]


def configs_of(plan):
    """The configs of a plan, with which a smaller problem runs the same kernels."""
    return {step.name: step.config for step in plan.steps}


def emulate(plan):
    """Run a plan on random data with every check on, and return each launch's report."""
    random = np.random.default_rng(0)
    arrays = [random.uniform(0.1, 1, view.shape).astype(view.dtype) for view in plan.inputs]
    with nbops.profile() as profile:
        CompiledPlan(get_device(f"emulator:{plan.spec.arch}"), plan, None)(arrays)
    return [launch.report for launch in profile.launches]
