"""Launching an operation on ``cuda`` or ``emulator``, planned once per layout of its arrays."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.host.plan import Chooser, CompiledPlan, Plan, Step
from nbops.kernels.cuda.host.product import Product
from nbops.kernels.cuda.host.space import rejection
from nbops.kernels.cuda.host.views import View
from nbops.kernels.isa import CHUNK
from nbops.kernels.operations.schema import Arrays, Operation
from nbops.kernels.problems import ConvProblem
from nbops.kernels.search import cost, gpu_choice, policy
from nbops.kernels.search.requests import ConvRequest
from nbops.runtime.devices import Array
from nbops.runtime.devices.gpu import GpuDevice
from nbops.runtime.devices.gpu_specs import GpuSpec
from nbops.runtime.devices.storage import aligned, assign

_PLANS_KEPT = 4096


class PlanCache:
    def __init__(self, device: GpuDevice) -> None:
        self.device = device
        self._compiled = functools.lru_cache(_PLANS_KEPT)(self._compile)
        self.clear = self._compiled.cache_clear
        self._note: Callable[[list[Step]], None] | None = None

    def dry_run(self, note: Callable[[list[Step]], None]) -> None:
        """From now on, hand each new plan's steps to ``note``, and compile and launch nothing."""
        self._note = note
        self.clear()

    def launch(
        self,
        operation: Operation,
        problem: Any,
        arrays: Arrays,
        search: bool,
        config: TileConfig | None,
        epoch: policy.Epoch | None,
    ) -> Any:
        if config is not None and not isinstance(config, TileConfig):
            raise TypeError(f"config must come from gemm_config for a GPU, got {config!r}")
        inputs: list[Array] = []
        layouts = tuple([None if x is None else self._layout(x, inputs) for x in arrays.values()])
        result = self._compiled(operation, problem, layouts, search, config, epoch)(inputs)
        if (out := arrays.get("out")) is None or result is out:
            return result
        assign(out, result)  # it was not aligned even to its elements
        return out

    def _layout(self, given: Any, inputs: list[Array]) -> Any:
        """What a plan depends on. Appends the arrays found to ``inputs``."""
        if isinstance(given, tuple):
            return type(given)(*[self._layout(member, inputs) for member in given])
        address, strides, itemsize = self.device.address(given), given.strides, given.itemsize
        if math.gcd(address, *strides) % itemsize:
            return self._layout(aligned(given), inputs)
        inputs.append(given)
        return given.shape, strides, given.dtype, address % CHUNK == 0

    def _compile(
        self,
        operation: Operation,
        problem: Any,
        layouts: tuple[Any, ...],
        search: bool,
        config: TileConfig | None,
        epoch: policy.Epoch | None,  # only a key: new flags or results call for a new plan
    ) -> CompiledPlan:
        given = dict(zip(operation.arrays, layouts, strict=True))
        choose: Chooser
        if config is not None:
            choose = functools.partial(_insist, config)
        elif self._note is not None:
            choose = cost.best_by_model
        else:
            is_conv = isinstance(problem, ConvProblem)
            request = ConvRequest.of(operation, problem, given) if is_conv else None
            choose = gpu_choice.chooser(self.device, request, search, compiles=True)
        plan = Plan(self.device.spec, choose)
        views = operation.map(lambda name, _, layout: _declare(plan, name, *layout), given)
        result = operation.planner(plan, problem, **views)
        if self._note is not None:
            self._note(plan.steps)
            plan.steps = []
        return CompiledPlan(self.device, plan, result)


of = functools.cache(PlanCache)


def _insist(config: TileConfig, product: Product, spec: GpuSpec) -> TileConfig:
    if reason := rejection(product, config, spec):
        raise ValueError(f"config ({config}) cannot be used: {reason}")
    return config


def _declare(
    plan: Plan,
    name: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype,
    starts_a_chunk: bool,
) -> View:
    in_elements = tuple(stride // dtype.itemsize for stride in strides)
    return plan.input(name, shape, dtype, in_elements, starts_a_chunk)
