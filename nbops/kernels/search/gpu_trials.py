"""Planning a request for a GPU, and running that plan on scratch data with a known answer."""

from typing import Any

from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.host.plan import Chooser, Plan, with_arrays
from nbops.kernels.cuda.host.product import Product
from nbops.kernels.operations.table import OPERATIONS
from nbops.kernels.search import cost
from nbops.kernels.search.requests import Request
from nbops.kernels.search.scratch import Scratch, arrays_of, bits
from nbops.runtime.devices import Array
from nbops.runtime.devices.gpu import GpuDevice, Launcher
from nbops.runtime.devices.gpu_specs import GpuSpec
from nbops.tuning.search import Rejected

_POISON = 0x7F  # repeated, a NaN or a number that no sum of the scratch data comes near


def planned(
    request: Request, spec: GpuSpec, choose: Chooser, patience: int = 0
) -> tuple[Plan, Any]:
    """Plan a request. Returns the plan, and the result with views in place of arrays."""
    plan = Plan(spec, choose, patience)
    views = request.arrays(lambda shape, dtype: plan.input("scratch", shape, dtype))
    return plan, OPERATIONS[request.operation].planner(plan, request.problem, **views)


def plan_of(
    request: Request, spec: GpuSpec, forced: dict[str, TileConfig] | None = None
) -> tuple[Plan, Any]:
    """Plan a request with the model's config for each product but the ``forced`` ones."""

    def choose(product: Product, spec: GpuSpec) -> TileConfig:
        return (forced or {}).get(product.name) or cost.best_by_model(product, spec)

    return planned(request, spec, choose)


def products_of(request: Request, spec: GpuSpec) -> dict[str, Product]:
    steps = plan_of(request, spec)[0].steps
    return {step.product.name: step.product for step in steps if step.product}


def verify(plan: Plan, result: Any, scratch: Scratch, device: GpuDevice) -> None:
    """Raises ``Rejected`` if the plan's results are wrong, or not all written."""
    workspace = allocate(plan, device)
    for array in workspace:
        array.reshape(-1).view("u1").fill(_POISON)
    arrays = [*scratch.arrays, *workspace]
    launch_all(plan.launchers(device), arrays)
    outputs = arrays_of(with_arrays(result, arrays))
    for output in outputs:
        if (bits(output) == int.from_bytes([_POISON] * output.itemsize)).any():
            raise Rejected("it leaves part of a result unwritten")
    scratch.verify(outputs)


def allocate(plan: Plan, device: GpuDevice) -> list[Array]:
    return [device.empty(view.shape, view.dtype) for view in plan.allocations]


def launch_all(launchers: list[Launcher], arrays: list[Array]) -> None:
    for launch in launchers:
        launch(arrays)
