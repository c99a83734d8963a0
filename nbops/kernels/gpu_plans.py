"""Planning and compiling an operation for ``cuda`` or ``emulator``, from its arrays' layouts."""

import functools
from typing import Any

from nbops.dtypes import from_cupy
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.host.plan import Chooser, CompiledPlan, Plan, Step
from nbops.kernels.cuda.host.product import Product
from nbops.kernels.cuda.host.space import rejection
from nbops.kernels.cuda.host.views import View
from nbops.kernels.operations.schema import Arrays, Operation
from nbops.kernels.problems import ConvProblem
from nbops.kernels.search import cost, gpu_choice
from nbops.kernels.search.requests import ConvRequest
from nbops.runtime.devices.gpu_specs import GpuSpec

#: Set to a list, it collects each new plan's steps, and nothing is compiled or launched.
dry_run: list[Step] | None = None


def compile_plan(
    operation: Operation, device: Any, problem: Any, layouts: Arrays, search: bool, config: Any
) -> CompiledPlan:
    choose: Chooser
    if isinstance(config, TileConfig):
        choose = functools.partial(_insist, config)
    elif config is not None:
        raise TypeError(f"config must come from gemm_config for a GPU, got {config!r}")
    elif dry_run is not None:
        choose = cost.best_by_model
    else:
        is_conv = isinstance(problem, ConvProblem)
        request = ConvRequest.of(operation, problem, layouts) if is_conv else None
        choose = gpu_choice.chooser(device, request, search, compiles=True)
    plan, result = planned(operation, device.spec, choose, problem, layouts)
    if dry_run is not None:
        dry_run.extend(plan.steps)
        plan.steps = []
    return CompiledPlan(device, plan, result)


def planned(
    operation: Operation, spec: GpuSpec, choose: Chooser, problem: Any, layouts: Arrays
) -> tuple[Plan, Any]:
    """The plan, and the result with views in place of arrays."""
    plan = Plan(spec, choose)

    def declare(name: str, _: Any, layout: tuple[Any, ...]) -> View:
        shape, strides, dtype, offset, _ = layout
        in_elements = tuple(stride // dtype.itemsize for stride in strides)
        return plan.input(name, shape, from_cupy(dtype), in_elements, aligned=offset == 0)

    return plan, operation.planner(plan, problem, **operation.map(declare, layouts))


def _insist(config: TileConfig, product: Product, spec: GpuSpec) -> TileConfig:
    if reason := rejection(product, config, spec):
        raise ValueError(f"config ({config}) cannot be used: {reason}")
    return config
