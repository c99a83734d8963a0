"""Tuning ahead of time, as ``nbops tune`` does.

The GPU modules load late, as tuning the CPU must not need numba-cuda.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from nbops.errors import DeviceError
from nbops.kernels.problems import INDEX_LIMIT, shape_of
from nbops.kernels.search import cpu_choice, offline
from nbops.kernels.search.offline.rows import OfflineRow
from nbops.kernels.search.requests import ALWAYS_K_MAJOR, ConvRequest, GemmRequest, Request
from nbops.runtime.devices import CPU, Device, get_device, has_gpu
from nbops.runtime.devices.gpu import GpuDevice
from nbops.runtime.devices.gpu_specs import GpuSpec, target_spec
from nbops.tuning import search
from nbops.tuning.results import Result


class Tuned(NamedTuple):
    task: search.Task
    result: Result
    config: Any
    seconds: float | None  # None if modelled
    default_seconds: float | None


@dataclass(frozen=True)
class Tuner:
    device: Device
    spec: GpuSpec | None  # None on cpu
    budget: float  # seconds for each search
    afresh: bool = False

    @classmethod
    def of(
        cls, device: str | None, target: str | None, budget: float, afresh: bool = False
    ) -> "Tuner":
        if target is not None:
            spec = target_spec(target)
            return cls(get_device(f"emulator:{spec.arch}"), spec, budget, afresh)
        if device is None and not has_gpu():
            raise DeviceError(
                "there is no GPU: --target h100 gives the cost model's choice for one, "
                "and --device cpu tunes this processor"
            )
        place = get_device(device or "cuda")
        return cls(place, place.spec if isinstance(place, GpuDevice) else None, budget, afresh)

    def require_fit(self, request: Request) -> None:
        """Refuse what a GPU cannot index, or what would make this machine swap or be killed."""
        axes = ("*mk", "*kn", "*mn") if request.operation == "gemm" else ("nhwc", "kirs", "npqk")
        sizes = [math.prod(shape_of(each, request.problem.sizes)) for each in axes]
        if self.spec is not None and max(sizes) >= INDEX_LIMIT:
            raise ValueError(f"each array must have fewer than 2**31 elements on a GPU: {request}")
        needed = sum(sizes) * request.dtype.itemsize
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if self.spec is None and needed > memory / 2:
            raise ValueError(
                f"{request} needs {needed / 1e9:,.1f} GB; the limit is half of this machine's "
                f"memory, {memory / 2e9:,.1f} GB"
            )

    def tune(self, request: Request) -> Iterator[Tuned]:
        """Tune each tiled launch of a request; none if the ``cpu`` device has no choice to make."""
        timer = search.timer_for(self.device) if self.budget else None
        for task in self._tasks(request):
            result = search.search(task, self.budget, timer, afresh=self.afresh)
            best, default = result.best, result.get(task.candidates()[0])
            assert best is not None  # or the search would have raised
            source = "model" if best.seconds is None else "measured"
            config = task.config_of(best.settings, source)
            yield Tuned(task, result, config, best.seconds, default.seconds if default else None)

    def write_row(self, path: Path, request: GemmRequest, tuned: Tuned) -> bool:
        """Add a result to an offline file. False if that keeps a timed row over a modelled one."""
        from nbops.kernels.search.gpu_choice import origin_of
        from nbops.kernels.search.gpu_trials import plan_of

        assert self.spec is not None
        plan, _ = plan_of(request, self.spec, {"gemm": tuned.config})
        workspace = sum(view.nbytes for view in plan.allocations if view.name == "split workspace")
        row = OfflineRow.of(request, tuned.config, workspace, tuned.seconds, origin_of(self.spec))
        return offline.add(path, row)

    def usual_layout(self, precision: str) -> str:
        """Where a GPU would repack any other, the layout that it multiplies in."""
        return "nt" if precision in ALWAYS_K_MAJOR and self.device is not CPU else "nn"

    def _tasks(self, request: Request) -> list[Any]:
        if self.spec is None:
            if isinstance(request, ConvRequest):
                request = replace(request, options=())
            worth_it = cpu_choice.is_worth_tuning(request.problem)
            return [cpu_choice.CpuTask(request)] if worth_it else []
        from nbops.kernels.search.gpu_task import GpuTask
        from nbops.kernels.search.gpu_trials import products_of

        assert isinstance(self.device, GpuDevice)
        products = products_of(request, self.spec)
        return [GpuTask(request, name, self.device, self.spec) for name in products]
