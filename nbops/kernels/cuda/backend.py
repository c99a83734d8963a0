"""The kernels of ``cuda`` and ``emulator``: plan once per layout, then allocate and launch."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbops.kernels.backend import GemmProblem
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.host import conv, resunit
from nbops.kernels.cuda.host.gemm import plan_gemm
from nbops.kernels.cuda.host.plan import Chooser, Plan, Prepared, Step
from nbops.kernels.cuda.host.product import Product
from nbops.kernels.cuda.host.space import rejection
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.isa import CHUNK
from nbops.kernels.records import (
    Affine,
    BatchNormSettings,
    ConvBatchNorm,
    FusedGradients,
    PendingGradient,
    SavedBatchNorm,
    Subsampled,
)
from nbops.kernels.search import cost, gpu_choice, policy
from nbops.runtime.devices import Array
from nbops.runtime.devices.gpu import GpuDevice
from nbops.runtime.devices.gpu_specs import GpuSpec
from nbops.runtime.devices.storage import aligned, assign

_PLANS_KEPT = 4096


class Call(NamedTuple):
    """A planning function with all that it needs but the arrays' addresses."""

    planner: Callable[..., Any]
    settings: tuple[Any, ...]
    names: tuple[str, ...]
    layouts: tuple[Any, ...]  # per name: None, a float, an array's layout, or a record of these

    def plan(self, spec: GpuSpec, choose: Chooser) -> tuple[Plan, Any]:
        """The plan, and the result with views in place of arrays."""
        plan = Plan(spec, choose)
        views = [_declare(plan, *pair) for pair in zip(self.names, self.layouts, strict=True)]
        return plan, self.planner(plan, *self.settings, *views)


class GpuBackend:
    def __init__(self, device: GpuDevice) -> None:
        self.device = device
        self._prepared = functools.lru_cache(_PLANS_KEPT)(self._prepare)
        self._note: Callable[[list[Step]], None] | None = None

    def dry_run(self, note: Callable[[list[Step]], None]) -> None:
        """From now on, hand each new plan's steps to ``note``, and compile and launch nothing."""
        self._note = note
        self._prepared.cache_clear()

    def gemm(
        self,
        problem: GemmProblem,
        a: Array,
        b: Array,
        bias: Array | None,
        scale_a: Array | None,
        scale_b: Array | None,
        out: Array | None,
        config: TileConfig | None,
    ) -> Array:
        if config is not None and not isinstance(config, TileConfig):
            raise TypeError(f"config must come from gemm_config for a GPU, got {config!r}")
        names = "a", "b", "bias", "scale_a", "scale_b", "out"
        result = self._run(
            plan_gemm, (problem,), names, (a, b, bias, scale_a, scale_b, out), False, config
        )
        if out is None or result is out:
            return result
        assign(out, result)  # it was not aligned even to its elements
        return out

    def conv2d(self, geometry: ConvGeometry, x: Array, weight: Array, search: bool) -> Array:
        return self._run(conv.plan_conv2d, (geometry,), ("x", "weight"), (x, weight), search)

    def conv2d_dgrad(
        self,
        geometry: ConvGeometry,
        grad_output: Array | PendingGradient,
        weight: Array,
        search: bool,
    ) -> Array:
        names = "grad_output", "weight"
        return self._run(conv.plan_dgrad, (geometry,), names, (grad_output, weight), search)

    def conv2d_wgrad(
        self, geometry: ConvGeometry, x: Array, grad_output: Array | PendingGradient, search: bool
    ) -> Array:
        names = "x", "grad_output"
        krsc = self._run(conv.plan_wgrad, (geometry,), names, (x, grad_output), search)
        return krsc.transpose(0, 3, 1, 2)

    def fused_backward(
        self,
        geometry: ConvGeometry,
        grad_output: Array | PendingGradient,
        weight: Array,
        bn: SavedBatchNorm,
        residual: Array | None,
        bn2: SavedBatchNorm | None,
        grad_add: Array | Subsampled | None,
        conv_input: Array | None,
        defer: bool,
        search: bool,
    ) -> FusedGradients:
        names = "grad_output", "weight", "bn", "residual", "bn2", "grad_add", "conv_input"
        arguments = grad_output, weight, bn, residual, bn2, grad_add, conv_input
        gradients = self._run(
            resunit.plan_fused_backward, (geometry, defer), names, arguments, search
        )
        return gradients._replace(weight=gradients.weight.transpose(0, 3, 1, 2))

    def conv_bn(
        self,
        geometry: ConvGeometry,
        x: Array,
        weight: Array,
        prologue: Affine | None,
        norm: BatchNormSettings,
        search: bool,
    ) -> ConvBatchNorm:
        names = "x", "weight", "prologue", "norm"
        return self._run(
            resunit.plan_conv_bn, (geometry,), names, (x, weight, prologue, norm), search
        )

    def scale_bias_add_relu(
        self, x1: Array, affine1: Affine, x2: Array | None, affine2: Affine | None
    ) -> Array:
        names = "x1", "affine1", "x2", "affine2"
        return self._run(resunit.plan_scale_bias_add_relu, (), names, (x1, affine1, x2, affine2))

    def _run(
        self,
        planner: Callable[..., Any],
        settings: tuple[Any, ...],
        names: tuple[str, ...],
        arguments: tuple[Any, ...],
        search: bool = False,
        config: TileConfig | None = None,
    ) -> Any:
        inputs: list[Array] = []
        layouts = tuple(
            [None if given is None else self._layout(given, inputs) for given in arguments]
        )
        epoch = policy.epoch(search)
        return self._prepared(planner, settings, names, layouts, search, config, epoch)(inputs)

    def _layout(self, given: Any, inputs: list[Array]) -> Any:
        """What a plan depends on. Appends the arrays found to ``inputs``."""
        if isinstance(given, tuple):
            return type(given)(*[self._layout(member, inputs) for member in given])
        if isinstance(given, float | int):
            return float(given)
        address, strides, itemsize = self.device.address(given), given.strides, given.itemsize
        if math.gcd(address, *strides) % itemsize:
            return self._layout(aligned(given), inputs)
        inputs.append(given)
        return given.shape, strides, given.dtype, address % CHUNK == 0

    def _prepare(
        self,
        planner: Callable[..., Any],
        settings: tuple[Any, ...],
        names: tuple[str, ...],
        layouts: tuple[Any, ...],
        search: bool,
        config: TileConfig | None,
        epoch: policy.Epoch | None,  # only a key: new flags or results call for a new plan
    ) -> Prepared:
        choose: Chooser
        if config is not None:
            choose = functools.partial(_insist, config)
        elif self._note is not None:
            choose = cost.best_by_model
        else:
            given = dict(zip(("geometry", *names), (*settings[:1], *layouts), strict=False))
            choose = gpu_choice.chooser(self.device, planner, given, search, compiles=True)
        plan, result = Call(planner, settings, names, layouts).plan(self.device.spec, choose)
        if self._note is not None:
            self._note(plan.steps)
            plan.steps = []
        return Prepared(self.device, plan, result)


def _insist(config: TileConfig, product: Product, spec: GpuSpec) -> TileConfig:
    if reason := rejection(product, config, spec):
        raise ValueError(f"config ({config}) cannot be used: {reason}")
    return config


def _declare(plan: Plan, name: str, layout: Any) -> Any:
    if hasattr(layout, "_fields"):
        members = zip(layout._fields, layout, strict=True)
        return type(layout)(*[_declare(plan, f"{name}.{field}", part) for field, part in members])
    if not isinstance(layout, tuple):
        return layout
    shape, strides, dtype, starts_a_chunk = layout
    in_elements = tuple(stride // dtype.itemsize for stride in strides)
    return plan.input(name, shape, np.dtype(dtype), in_elements, starts_a_chunk)
