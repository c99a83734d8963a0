"""Benchmark a ResNet-50 training step: speed, peak memory and saved bytes.

Forward, loss, backward and SGD with momentum are one program, with and without ``fuse_resunit``.
On a GPU both are compiled, and replay as a CUDA graph.
16-bit types train float32 weights, and float16 scales its loss. The error is the distance between
the two programs' gradients. Saved bytes are what the forward hands to the backward, weights aside.
"""

import functools
import itertools
import math
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import nbops
from nbops import nn, ops, passes
from nbops.benchmark import main_loops
from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.resnet50_layers import layers
from nbops.benchmark.results import OURS, Row
from nbops.benchmark.suites import reference
from nbops.compiler.compiled import UNFUSED
from nbops.compiler.static import StaticFunction
from nbops.dtypes import FLOAT16, accumulator, element_type

LR, MOMENTUM, WEIGHT_DECAY = 0.01, 0.9, 1e-4
FIRST_LOSS_SCALE = 1024.0  # low enough that the first step is not skipped
IMAGE_SIZE = 224
PASSES = {OURS: [passes.fuse_resunit], "unfused": []}

_QUICK_SHAPE = 2, 64
_EMULATED_SHAPE = 4, 32, 32, 3
_LAST_GAMMA = 0.2  # at 1, an untrained network of this depth amplifies rounding errors to order 1


def _staged(step: Callable[..., Any], variant: str, device: str) -> Callable[..., Any]:
    if device == "cpu":
        return nbops.to_static(step, PASSES[variant])
    return nbops.compile(step) if variant == OURS else StaticFunction(step, UNFUSED, None)


class Trainer:
    """Runs training steps, and keeps the weights and the optimiser's state between them."""

    def __init__(self, model: nn.Module, variant: str, images: Any, labels: Any) -> None:
        self._model, self._batch = model, (images, labels)
        self._step = _staged(self._pure_step, variant, images.device)
        self.params, self.state = model.snapshot()
        zeros = nn.SGD(model.parameters(), LR).state_dict()  # each laid out as its parameter is
        self.velocity = {name: zeros[f"velocity.{name}"] for name in self.params}
        self.loss_scale = None
        if images.dtype == FLOAT16:
            scale = nbops.tensor(FIRST_LOSS_SCALE, "float32", images.device)
            self.loss_scale = nn.LossScale(scale, nbops.tensor(0, device=images.device))

    def step(self) -> None:
        carried = self._step(self.params, self.state, self.velocity, self.loss_scale, *self._batch)
        self.params, self.state, self.velocity, self.loss_scale = carried

    def _pure_step(
        self, params: Any, state: Any, velocity: Any, loss_scale: Any, images: Any, labels: Any
    ) -> Any:
        def loss_of(params: Any) -> Any:
            logits, new_state = nn.functional_call(self._model, params, state, images)
            loss = ops.cross_entropy(logits, labels)
            return loss if loss_scale is None else loss_scale.scaled(loss), new_state

        grads, new_state = nbops.grad(loss_of, has_aux=True)(params)
        options: dict[str, Any] = {"momentum": MOMENTUM, "weight_decay": WEIGHT_DECAY}
        if loss_scale is not None:
            grads, options["where"] = loss_scale.unscaled(grads)
            loss_scale = loss_scale.updated(options["where"])
        params, velocity = nn.sgd_update(params, grads, velocity, LR, **options)
        return params, new_state, velocity, loss_scale


def cases(settings: Settings) -> Iterator[Case]:
    """A ResNet-50 training step, fused against unfused"""
    if settings.on_emulator:  # it would spend minutes compiling
        return
    shape = batch_shape(settings)
    yield Case("x".join(map(str, shape)), functools.partial(run, settings, shape))


def batch_shape(settings: Settings) -> tuple[int, ...]:
    batch, size = _QUICK_SHAPE if settings.quick else (256 if settings.on_gpu else 16, IMAGE_SIZE)
    return _EMULATED_SHAPE if settings.is_emulated else (settings.batch or batch, size, size, 3)


def make_model(settings: Settings) -> nn.ResNet:
    """Build ResNet-50, or for an emulated GPU one narrow block of each kind."""
    sliver = functools.partial(nn.ResNet, (2, 1), 16, bottleneck=True, width=8)
    model = (sliver if settings.is_emulated else nn.resnet50)(rng=0)
    with nbops.no_grad():
        for name, param in model.parameters().items():
            if name.endswith("bn3.weight"):
                param *= _LAST_GAMMA
    return model.to(settings.device_name, dtype=accumulator(settings.dtype))


def make_batch(settings: Settings, shape: tuple[int, ...]) -> tuple[nbops.Tensor, nbops.Tensor]:
    rng, device = np.random.default_rng(0), settings.device_name
    images = nbops.tensor(settings.random(rng, shape), device=device)
    return images, nbops.tensor(rng.integers(0, 10, shape[0]), device=device)


def run(settings: Settings, shape: tuple[int, ...], **peers: Callable[[], object]) -> Row:
    """Check and time a step, fused and unfused, in turns with the ``peers``' steps."""
    model, batch = make_model(settings), make_batch(settings, shape)
    trainers = {variant: Trainer(model, variant, *batch) for variant in PASSES}
    row = Row(flops=_flops(shape))
    with nbops.profile() as recorded:
        gradients = list(map(_first_gradient, trainers.values()))
    row.errors[OURS] = error = reference.relative_error(*gradients)
    peaks = {variant: _peak_bytes(settings, trainer) for variant, trainer in trainers.items()}
    if settings.on_gpu:
        row.facts["loop"] = main_loops.describe(recorded.launches)
    # Rounding flips some ReLUs, which moves a gradient by about the square root of the precision.
    allowed = element_type(settings.dtype).tolerance.training_step
    if not error <= allowed:
        row.failures.append(f"{OURS}: error {error:.2g}, over {allowed:g}")
    else:
        calls: dict[str, Any] = {variant: [trainer.step] for variant, trainer in trainers.items()}
        calls |= {name: [step] for name, step in peers.items()}
        # The check of the labels waits for the GPU, so the timer cannot capture a step.
        row.timings = settings.measure(calls, repeats=5, capture=False)
    for variant, peak in peaks.items():
        prefix = "" if variant == OURS else f"{variant} "
        if variant in row.timings:
            row.facts[f"{prefix}images/s"] = shape[0] / row.timings[variant].seconds
        row.facts[f"{prefix}peak MB"] = peak / 1e6
        row.facts[f"{prefix}saved MB"] = saved_bytes(model, variant, batch[0]) / 1e6
    return row


def saved_bytes(model: nn.Module, variant: str, images: Any) -> int:
    """Count the bytes that the forward saves for the backward. ``images`` may be a Spec."""
    static = nbops.to_static(lambda *args: nn.functional_call(model, *args)[0], PASSES[variant])
    arguments = model.parameters(), model.buffers(), images
    forward = static.program(*arguments)
    weights = set(forward.inputs[: len(arguments[0])])
    for node in forward.nodes:
        if node.name == "transpose" and node.inputs[0] in weights:  # a view, which takes no memory
            weights.update(node.outputs)
    *saved, _cotangent = static.program(*arguments, backward=True).inputs
    return _nbytes([value for value in saved if value not in weights])


def _first_gradient(trainer: Trainer) -> np.ndarray:
    trainer.step()
    return np.concatenate([velocity.numpy().ravel() for velocity in trainer.velocity.values()])


def _nbytes(arrays: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def _flops(shape: tuple[int, ...]) -> int:
    """Of the convolutions: three products each, but the images need no gradient."""
    stem, *others = (layer.geometry.flops for layer in layers(shape[0]))
    return (2 * stem + 3 * sum(others)) * shape[1] * shape[2] // IMAGE_SIZE**2


def _peak_bytes(settings: Settings, trainer: Trainer) -> int:
    """The weights and velocities that a step starts with, and the most that it allocates.

    On a GPU this must be the second step, which makes the graph and so allocates its memory.
    """
    watch = _peak_on_gpu if settings.on_gpu else _peak_on_host
    return _nbytes([*trainer.params.values(), *trainer.velocity.values()]) + watch(trainer.step)


def _peak_on_host(call: Callable[[], None]) -> int:
    tracemalloc.start()  # NumPy reports its arrays to it
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _peak_on_gpu(call: Callable[[], None]) -> int:
    import cupy

    class Watch(cupy.cuda.MemoryHook):  # which sees every pool, a graph's included
        name = "peak"

        def malloc_postprocess(self, mem_size: int, **_: int) -> None:
            changes.append(mem_size)

        def free_postprocess(self, mem_size: int, **_: int) -> None:
            changes.append(-mem_size)

    changes = [0]
    with Watch():
        call()
    return max(itertools.accumulate(changes))
