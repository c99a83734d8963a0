"""Benchmark ``nbops.compile`` beside eager nbops, eager PyTorch and ``torch.compile``.

Chains are forward plus backward. The force field's step is its loss, which holds a gradient, and
that loss's gradients; it is in float32, and needs the clone's ``examples`` folder.
"""

import dataclasses
import functools
import importlib.util
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import nbops
from nbops import ops
from nbops.benchmark.cases import Case, Contender, Settings, check_and_time, to_host, to_torch
from nbops.benchmark.environment import CHECKOUT
from nbops.benchmark.results import OURS, Row
from nbops.benchmark.suites import reference

EAGER, TORCH, TORCH_COMPILE = "nbops eager", "PyTorch", "torch.compile"

#: Each takes a library, ``x [rows, width]`` and two vectors.
CHAINS: dict[str, Callable[..., Any]] = {
    "gelu": lambda lib, x, w, b: lib.gelu(x * w + b),
    "softmax": lambda lib, x, w, b: lib.softmax(x * w + b, -1),
    "layer_norm": lambda lib, x, w, b: lib.layer_norm(x + lib.tanh(x), x.shape[-1:], w, b),
}
_EXAMPLE = CHECKOUT / "examples" / "force_field.py"


def cases(settings: Settings) -> Iterator[Case]:
    """Compiled functions"""
    yield from chains(settings)
    if _EXAMPLE.exists() and not (settings.on_emulator or settings.quick):
        atoms = settings.pick(cpu=192, cuda=192, emulator=24)
        yield Case(f"force field, {atoms} atoms", functools.partial(force_field, settings, atoms))


def chains(settings: Settings) -> Iterator[Case]:
    """Chains of ops, forward plus backward"""
    shapes = settings.pick(
        cpu=[(256, 1024), (4096, 1024), (32768, 100)], cuda=[(16384, 1024)], emulator=[(20, 64)]
    )
    for name in CHAINS:
        for shape in shapes[:1] if settings.quick else shapes:
            run = functools.partial(chain, settings, name, shape)
            yield Case(f"{name} {shape[0]}x{shape[1]}", run)


def torch_library(torch: Any) -> Any:
    """PyTorch under the names of ``nbops.ops``."""
    found = {name: getattr(torch.nn.functional, name) for name in ("gelu", "layer_norm")}
    same = ("where", "sqrt", "rsqrt", "clip", "tanh", "softmax", "concatenate")
    return types.SimpleNamespace(**found, **{name: getattr(torch, name) for name in same})


def _worst_error(expected: Sequence[Any]) -> Callable[[Sequence[Any]], float]:
    """Make the check that gives the largest relative error among several results."""

    def error_of(results: Sequence[Any]) -> float:
        pairs = zip(results, expected, strict=True)
        return max(reference.relative_error(to_host(x).astype(np.float64), y) for x, y in pairs)

    return error_of


def chain(settings: Settings, name: str, shape: tuple[int, int]) -> Row:
    """Check and time one of ``CHAINS``, forward plus backward."""

    def ours(function: Callable[..., Any], dtype: Any = None) -> Contender:
        def prepare(arrays: Any) -> Callable[[], Any]:
            tensor = functools.partial(nbops.tensor, dtype=dtype, device=settings.device_name)
            dy, leaves = tensor(arrays[0]), [tensor(x, requires_grad=True) for x in arrays[1:]]

            def step() -> list[Any]:
                for leaf in leaves:
                    leaf.grad = None
                y = function(*leaves)
                y.backward(dy)
                return [y.detach(), *(leaf.grad for leaf in leaves)]

            return step

        return prepare

    def theirs(torch: Any, function: Callable[..., Any]) -> Contender:
        def prepare(arrays: Any) -> Callable[[], Any]:
            dy, leaves = to_torch(arrays[0]), [to_torch(x).requires_grad_() for x in arrays[1:]]

            def step() -> list[Any]:
                y = function(*leaves)
                return [y.detach(), *torch.autograd.grad(y, leaves, dy)]

            return step

        return prepare

    rng = np.random.default_rng(0)
    inputs = tuple(settings.random(rng, each) for each in (shape, shape, shape[1:], shape[1:]))
    eager = functools.partial(CHAINS[name], ops)
    contenders = {OURS: ours(nbops.compile(eager)), EAGER: ours(eager)}
    if (torch := settings.torch()) and not settings.on_emulator:
        function = functools.partial(CHAINS[name], torch_library(torch))
        torch.compiler.reset()  # else the ninth shape passes its limit of recompilations
        compiled = torch.compile(function, fullgraph=True, dynamic=False)
        contenders |= {TORCH: theirs(torch, function), TORCH_COMPILE: theirs(torch, compiled)}
    expected = [to_host(x) for x in ours(eager, np.float64)(inputs)()]
    return check_and_time(
        settings, contenders, inputs, _worst_error(expected), flops=0, nbytes=5 * inputs[0].nbytes
    )


@functools.cache
def example() -> Any:
    """Import ``examples/force_field.py``."""
    spec = importlib.util.spec_from_file_location("force_field", _EXAMPLE)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # for torch.compile
    spec.loader.exec_module(module)
    return module


def torch_force_field(torch: Any, model: Any, compiled: bool = False) -> Callable[..., Any]:
    """The example's loss. Eager users write the forces with autograd, which does not compile."""
    field = example()
    energy = functools.partial(field.energy, model=model, lib=torch_library(torch))

    def with_autograd(parameters: Any, frame: Any) -> Any:
        positions = frame.positions.detach().requires_grad_()
        predicted = energy(parameters, positions, frame.neighbours)
        (slope,) = torch.autograd.grad(predicted, positions, create_graph=True)
        return field.errors(predicted, slope, frame)

    def with_func(parameters: Any, frame: Any) -> Any:
        of_positions = torch.func.grad_and_value(energy, argnums=1)
        slope, predicted = of_positions(parameters, frame.positions, frame.neighbours)
        return field.errors(predicted, slope, frame)

    return torch.compile(with_func, dynamic=False) if compiled else with_autograd


def force_field(settings: Settings, atoms: int, torch_compile: bool = False) -> Row:
    """Check and time the example's loss and gradients. ``torch.compile`` takes minutes on it."""
    settings, field = dataclasses.replace(settings, dtype_name="float32"), example()
    rng, model = np.random.default_rng(0), field.Model()
    initial = field.initial_parameters(rng, model)
    frame = field.lennard_jones_frame(rng, atoms, model)

    def unpacked(arrays: Any, convert: Callable[[Any], Any]) -> tuple[dict[str, Any], Any]:
        tensors = list(map(convert, arrays))
        return dict(zip(initial, tensors, strict=False)), field.Frame(*tensors[len(initial) :])

    def ours(function: Callable[..., Any], dtype: Any = np.float32) -> Contender:
        def tensor(x: Any) -> Any:
            return nbops.tensor(x, dtype if x.dtype.kind == "f" else None, settings.device_name)

        def prepare(arrays: Any) -> Callable[[], Any]:
            arguments = *unpacked(arrays, tensor), model
            return lambda: list(function(*arguments)[1].values())

        return prepare

    def theirs(torch: Any, loss: Callable[..., Any]) -> Contender:
        def prepare(arrays: Any) -> Callable[[], Any]:
            parameters, on_device = unpacked(arrays, to_torch)
            leaves = [x.requires_grad_() for x in parameters.values()]
            return lambda: torch.autograd.grad(loss(parameters, on_device), leaves)

        return prepare

    inputs = tuple(map(settings.device.asarray, (*initial.values(), *frame)))
    eager = nbops.value_and_grad(field.loss)
    compiled = nbops.compile(eager, specs=[None, field.frame_specs(model)])
    contenders = {OURS: ours(compiled), EAGER: ours(eager)}
    if torch := settings.torch():
        contenders[TORCH] = theirs(torch, torch_force_field(torch, model))
        if torch_compile:
            contenders[TORCH_COMPILE] = theirs(
                torch, torch_force_field(torch, model, compiled=True)
            )
    expected = [to_host(x) for x in ours(eager, np.float64)(inputs)()]
    activations = 4 * atoms * model.neighbours * model.embedding * 100  # about 100 such arrays
    return check_and_time(
        settings, contenders, inputs, _worst_error(expected), flops=0, nbytes=activations
    )
