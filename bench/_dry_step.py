"""List what a training step launches on an H100, with real CuPy, but with no kernel run.

The tests' emulated GPU answers CuPy. Its memory is never touched here, so any size will do. All of
this changes the process for good, so it needs one of its own.
"""

import math
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import _common  # noqa: F401 (finds the tests)
import numpy as np

import nbops
from nbops import nn
from nbops.benchmark.suites.resnet50 import Trainer
from nbops.emulator.execution.driver import LoadedFunction
from nbops.emulator.memory import allocations
from nbops.kernels import gpu_plans
from nbops.kernels.cuda.host.plan import Plan, Step
from nbops.kernels.search import self_test
from nbops.runtime import graphs
from nbops.runtime.devices import get_device
from nbops.runtime.devices.cuda_device import CudaDevice
from nbops.runtime.devices.gpu import Address
from nbops.runtime.devices.gpu_specs import target_spec
from tests import emulated_gpu
from tests.emulated_gpu.machine import Machine

H100 = target_spec("h100")
_LARGEST_COPY = 1 << 16  # that is really made, as the check of the labels needs


@dataclass
class Launched:
    name: str
    threads: int
    step: Step | None = None  # of a planned kernel
    generated_bytes: int | None = None  # in the arrays of a kernel that `compile` made

    @property
    def is_cupys(self):
        return self.step is None and self.generated_bytes is None


@dataclass
class Recording:
    launches: list[Launched] = field(default_factory=list)  # of a step that runs directly
    calls: list[Any] = field(default_factory=list)  # each distinct one, and its configs
    replayed: int = 0  # the kernels and copies of a later step
    graphs: int = 0  # that it launches


def record(variant, shape, depths=(3, 4, 6, 3)):
    recording = Recording()
    _install(recording)
    device = get_device("cuda")
    model = nn.ResNet(depths, bottleneck=True, rng=0).to("cuda")
    images = nbops.Tensor(device.empty(shape, np.float16), device)
    labels = nbops.tensor(np.zeros(shape[0], int), device="cuda")
    trainer = Trainer(model, variant, images, labels)
    with mock.patch.object(graphs, "_pays", return_value=False):
        trainer.step()  # which also makes the constants
        recording.launches = []
        trainer.step()
        launches = list(recording.launches)
    trainer = Trainer(model, variant, images, labels)
    for _ in range(3):  # run directly, captured, and replayed
        device.synchronize()
        recording.launches, recording.replayed, recording.graphs = [], 0, 0
        trainer.step()
    device.synchronize()
    recording.launches = launches
    return recording


def _after(owner, name, note):
    """Call ``note(result, *arguments)`` after each call. It returns the result."""
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments: note(real(*arguments), *arguments))


def _install(recording):
    def count(*_):
        recording.replayed += 1

    def copy(target, source):
        count()
        if target.nbytes <= _LARGEST_COPY:
            np.copyto(target, source)

    def launched(_, function, geometry):
        threads = math.prod((*geometry.grid, *geometry.block))
        recording.launches.append(Launched(function.name, threads))

    def prepared(launcher, device, launch):
        def run(arrays):
            launcher(arrays)
            used = {each.position for each in launch.arguments if isinstance(each, Address)}
            recording.launches[-1].generated_bytes = sum(arrays[at].nbytes for at in used)

        return run

    def planned(launchers, plan, device):
        def naming(launcher, step):
            def run(arrays):
                launcher(arrays)
                recording.launches[-1].step, recording.launches[-1].generated_bytes = step, None

            return run

        configs[:] = [step.config for step in plan.steps if step.config]
        return list(map(naming, launchers, plan.steps))

    def compiled(plan, operation, device, problem, layouts, *_):
        recording.calls.append((operation, problem, layouts, list(configs)))
        return plan

    def replayed(results, *_):
        recording.graphs += 1
        return results

    configs = []
    Machine.sms, Machine.l2_bytes = H100.sms, H100.l2_bytes
    emulated_gpu.install(H100.arch)
    emulated_gpu.runtime.np = mock.Mock(wraps=np, copyto=copy, uint8=np.uint8)
    allocations.poisoned_bytes = lambda size: allocations.aligned_bytes(size, allocations.ALIGNMENT)
    self_test._verdict = lambda device, check: None
    LoadedFunction.run = count
    _after(LoadedFunction, "check", launched)
    _after(CudaDevice, "prepare", prepared)
    _after(Plan, "launchers", planned)
    _after(gpu_plans, "compile_plan", compiled)
    _after(graphs._Graph, "replay", replayed)
