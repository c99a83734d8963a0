"""The GPU kernels' plans for problems of any size, worked out with no arrays and no device."""

import numpy as np

import nbops
from nbops.dtypes import FLOAT16, INT8, INT32, accumulator
from nbops.kernels.cuda.host import conv, resunit
from nbops.kernels.cuda.host.gemm import plan_gemm
from nbops.kernels.cuda.host.plan import Plan, Prepared
from nbops.kernels.problems import GemmProblem
from nbops.kernels.records import (
    Affine,
    BatchNormSettings,
    PendingGradient,
    SavedBatchNorm,
    Subsampled,
)
from nbops.kernels.search.cost import best_by_model
from nbops.runtime.devices import get_device


def gemm(spec, m, n, k, dtype=FLOAT16, ta=False, tb=False, config=None, tf32=False):
    plan = Plan(spec, best_by_model if config is None else lambda *_: config)
    a = plan.input("a", (m, k), dtype, (1, m) if ta else None)
    b = plan.input("b", (k, n), dtype, (1, k) if tb else None)
    problem = GemmProblem((), m, n, k, dtype, INT32 if dtype == INT8 else dtype, tf32=tf32)
    plan_gemm(plan, problem, a, b)
    return plan


def emulate(plan):
    """Run a plan on random data with every check on, and return its launches."""
    random = np.random.default_rng(0)

    def array(view):
        flat = random.uniform(0.1, 1, view.shape).astype(view.dtype).ravel()
        strides = [stride * flat.itemsize for stride in view.strides]
        return np.ndarray(view.shape, view.dtype, flat.view(np.uint8), strides=strides)

    with nbops.profile() as profile:
        device = get_device(f"emulator:{plan.spec.arch}")
        Prepared(device, plan, None)([array(view) for view in plan.inputs])
    return profile.launches


def configs_of(plans):
    """A chooser that repeats these plans' choices, so a small problem runs the same kernels."""
    chosen = {step.name: step.config for plan in plans for step in plan.steps}
    return lambda product, spec: chosen[product.name]


class LayerPlans:
    """One layer's calls, with channels-last weights. Each method returns a new plan."""

    def __init__(self, spec, layer, dtype=FLOAT16, choose=best_by_model):
        self.spec, self.layer, self.geometry, self.dtype = spec, layer, layer.geometry, dtype
        self.choose = choose

    def fused_backward(self, pending=False, defer=False, add_stride=1):
        plan, mode = self._plan(), self.layer.mode
        resunit.plan_fused_backward(
            plan,
            self.geometry,
            defer,
            self._gradient(plan, pending),
            self._weight(plan),
            self._saved(plan),
            residual=self._input(plan) if mode == "shortcut" else None,
            bn2=self._saved(plan) if mode == "dual" else None,
            grad_add=self._added(plan, add_stride) if self.layer.grad_add else None,
            conv_input=None if mode == "plain" else self._input(plan),
        )
        return plan

    def dgrad(self, pending=False):
        plan = self._plan()
        conv.plan_dgrad(plan, self.geometry, self._gradient(plan, pending), self._weight(plan))
        return plan

    def wgrad(self, pending=False):
        plan = self._plan()
        conv.plan_wgrad(plan, self.geometry, self._input(plan), self._gradient(plan, pending))
        return plan

    def forward(self):
        plan = self._plan()
        conv.plan_conv2d(plan, self.geometry, self._input(plan), self._weight(plan))
        return plan

    def fused_forward(self):
        plan, g = self._plan(), self.geometry
        prologue = Affine(*self._vectors(plan, 3, g.c)) if self.layer.mode == "plain" else None
        norm = BatchNormSettings(*self._vectors(plan, 4, g.k), 1e-5, 0.1)
        resunit.plan_conv_bn(plan, g, self._input(plan), self._weight(plan), prologue, norm)
        return plan

    def _plan(self):
        return Plan(self.spec, self.choose)

    def _input(self, plan):
        return plan.input(f"x{len(plan.inputs)}", self.geometry.input_shape, self.dtype)

    def _added(self, plan, step):
        if step == 1:
            return self._input(plan)
        n, h, w, c = self.geometry.input_shape
        return Subsampled(plan.input("add", (n, h // step, w // step, c), self.dtype), step, step)

    def _weight(self, plan):
        g = self.geometry
        return plan.input("weight", (g.k, g.r, g.s, g.c), self.dtype).transpose(0, 3, 1, 2)

    def _vectors(self, plan, count, channels):
        return [plan.input("vector", (channels,), accumulator(self.dtype)) for _ in range(count)]

    def _saved(self, plan):
        return SavedBatchNorm(self._input(plan), *self._vectors(plan, 4, self.geometry.c))

    def _gradient(self, plan, pending):
        dy = plan.input("dy", self.geometry.output_shape, self.dtype)
        if not pending:
            return dy
        coefficients = plan.input("vector", (4, self.geometry.k), accumulator(self.dtype))
        return PendingGradient(dy, plan.input("y", dy.shape, self.dtype), coefficients)
