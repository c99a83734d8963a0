"""Checking a backward pass against finite differences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbops import ops
from nbops.autodiff.dispatch import as_tensor
from nbops.autodiff.functional import chosen_positions, vjp
from nbops.autodiff.state import no_grad
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import FLOAT64, element_type, is_float
from nbops.ir import trees
from nbops.ir.values import is_dynamic
from nbops.transforms.derivatives import jvp

Flat = Callable[..., list[Tensor]]  # from float Tensors to float Tensors

_MOST_ELEMENTS = 512  # of one input, differenced one by one; the rest are checked together


class _Comparison(NamedTuple):
    excess: float  # the error over what is allowed
    position: int
    analytic: float
    numeric: float


@dataclass
class _Problem:
    """``function`` is differentiated, and ``reference`` is differenced."""

    function: Flat
    reference: Flat
    inputs: list[Tensor]
    names: list[str]
    subject: str = "gradient"


def _float64(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy().astype(FLOAT64)


def _like(tensor: Tensor, array: np.ndarray, dtype: np.dtype) -> Tensor:
    return as_tensor(np.asarray(array, dtype), tensor._device)


def _typical(array: np.ndarray) -> float:
    """The root mean square of the finite elements."""
    finite = array[np.isfinite(array)]
    return float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0


def _float_results(result: Any) -> list[Tensor]:
    results = map(as_tensor, trees.flatten(result, is_dynamic)[0])
    floats = [y for y in results if is_float(y.dtype)]
    if not floats:
        raise TypeError("gradcheck: the function returns no floating-point array")
    return floats


def _first_problem(
    f: Callable[..., Any], reference: Callable[..., Any], args: tuple[Any, ...], argnums: Any
) -> _Problem:
    leaves, tree = trees.flatten(args, is_dynamic)
    paths = [path[1:].split("]", 1) for path in tree.paths()]
    positions = range(len(args)) if argnums is None else chosen_positions(argnums, len(args))
    floats = [index for index, leaf in enumerate(leaves) if is_float(as_tensor(leaf).dtype)]
    checked = [
        index
        for index in floats
        if int(paths[index][0]) in positions
        and (argnums is not None or type(leaves[index]) is not float)
    ] or [index for index in floats if argnums is None]
    if not checked:
        raise TypeError("gradcheck: there is no floating-point input to check")

    def flat(function: Callable[..., Any], widens: bool) -> Flat:
        def call(*inputs: Tensor) -> list[Tensor]:
            merged = list(leaves)
            for index in floats if widens and inputs[0].dtype == FLOAT64 else ():
                if type(merged[index]) is not float:
                    merged[index] = merged[index].astype(FLOAT64)
            for index, tensor in zip(checked, inputs, strict=True):
                merged[index] = tensor
            return _float_results(function(*tree.build(merged)))

        return call

    inputs = [as_tensor(leaves[index]).detach() for index in checked]
    names = [f"input {''.join(paths[index])}" for index in checked]
    return _Problem(flat(f, widens=False), flat(reference, widens=True), inputs, names)


def _next_problem(problem: _Problem, upstream: list[Tensor], order: int) -> _Problem:
    """The backward pass as a function of the inputs and of the upstream gradients."""
    count = len(problem.inputs)

    def backward_of(function: Flat) -> Flat:
        return lambda *inputs: list(vjp(function, *inputs[:count])[1](list(inputs[count:])))

    names = [f"the upstream gradient of output {index}" for index in range(len(upstream))]
    return _Problem(
        backward_of(problem.function),
        backward_of(problem.reference),
        problem.inputs + upstream,
        problem.names + names,
        f"gradient of order {order}",
    )


class _Differences:
    """Central differences of the reference's results, weighted by the upstream gradients."""

    def __init__(self, problem: _Problem, upstream: list[Tensor], eps: float | None) -> None:
        self.reference = problem.reference
        self.inputs = [x.astype(FLOAT64) for x in problem.inputs]
        self.weights = [_float64(g) for g in upstream]
        try:
            results = self.reference(*self.inputs)
        except Exception as error:
            error.add_note("gradcheck takes differences in float64: pass a float64 reference=")
            raise
        if [y.shape for y in results] != [g.shape for g in upstream]:
            raise ValueError("gradcheck: the reference's results have other shapes than f's")
        coarsest = min((y.dtype for y in results), key=lambda dtype: dtype.itemsize)
        step = element_type(coarsest).difference_step
        if step is None:
            raise TypeError(f"gradcheck: {coarsest} is too coarse; pass a float64 reference=")
        self.eps = step if eps is None else eps
        # Rounding in the results, which the division by the step magnifies.
        sizes = [np.abs(_float64(y) * g) for y, g in zip(results, self.weights, strict=True)]
        largest = max(np.max(size, initial=0, where=np.isfinite(size)) for size in sizes)
        self.noise = 4 * float(np.finfo(coarsest).eps) * largest / self.eps

    def changes(self, index: int, direction: np.ndarray) -> list[np.ndarray]:
        """Of each result, from one step back to one step forward."""
        x, sides = self.inputs[index], []
        for step in (self.eps, -self.eps):
            inputs = list(self.inputs)
            inputs[index] = _like(x, _float64(x) + step * direction.reshape(x.shape), FLOAT64)
            with no_grad():
                sides.append([_float64(y) for y in self.reference(*inputs)])
        with np.errstate(invalid="ignore"):
            return [np.where(a == b, 0, a - b) for a, b in zip(*sides, strict=True)]

    def along(self, index: int, direction: np.ndarray) -> float:
        pairs = zip(self.changes(index, direction), self.weights, strict=True)
        return float(sum(np.sum(d * g) for d, g in pairs)) / (2 * self.eps)


class _InputCheck:
    """Compares one input's gradient with differences."""

    def __init__(
        self, differences: _Differences, index: int, gradient: Tensor, rtol: float, atol: Any
    ) -> None:
        self.differences, self.index, self.rtol = differences, index, rtol
        self.gradient = _float64(gradient).ravel()
        self.atol = differences.noise + rtol * _typical(self.gradient) if atol is None else atol

    def compare(self, positions: np.ndarray, signs: Any = 1.0) -> _Comparison:
        direction = np.zeros(self.gradient.size)
        direction[positions] = signs
        numeric = self.differences.along(self.index, direction)
        analytic = float(np.sum(self.gradient[positions] * signs))
        # Independent errors add in squares, so a large input is held nearly as tightly as a small.
        allowed = self.atol * np.sqrt(positions.size) + self.rtol * abs(numeric)
        error = abs(analytic - numeric)
        excess = error / max(allowed, np.finfo(FLOAT64).tiny) if np.isfinite(error) else np.inf
        return _Comparison(excess, int(positions[0]), analytic, numeric)

    def elements(self, rng: np.random.Generator) -> list[_Comparison]:
        """Every element, or a sample and the worst of the others, found by halving."""
        order = rng.permutation(self.gradient.size)
        sample, rest = np.sort(order[:_MOST_ELEMENTS]), order[_MOST_ELEMENTS:]
        found = [self.compare(position) for position in sample.reshape(-1, 1)]
        signs = rng.choice([-1.0, 1.0], self.gradient.size)
        while rest.size > 1:
            halves = np.array_split(rest, 2)
            rest = max(halves, key=lambda half: self.compare(half, signs[half]).excess)
        return [*found, self.compare(rest)] if rest.size else found


def _tolerance(rtol: float | None, tensors: list[Tensor]) -> float:
    default = max(element_type(x.dtype).tolerance.finite_differences for x in tensors)
    return default if rtol is None else rtol


def _check_forward(
    problem: _Problem, rng: np.random.Generator, eps: Any, rtol: float | None, atol: float | None
) -> None:
    """Check every element of the results' tangents, for a random tangent of each input in turn."""
    results = problem.function(*problem.inputs)
    differences = _Differences(problem, list(map(ops.ones_like, results)), eps)
    rtol = _tolerance(rtol, [*problem.inputs, *results])
    for index, (name, x) in enumerate(zip(problem.names, problem.inputs, strict=True)):

        def of_one(x: Tensor, index: int = index) -> list[Tensor]:
            return problem.function(*problem.inputs[:index], x, *problem.inputs[index + 1 :])

        direction = _like(x, rng.uniform(-1, 1, x.shape), x.dtype)
        tangents = map(_float64, jvp(of_one, [x], [direction])[1])
        changes = differences.changes(index, _float64(direction))
        for output, (analytic, change) in enumerate(zip(tangents, changes, strict=True)):
            numeric = change / (2 * differences.eps)
            floor = differences.noise + rtol * _typical(numeric) if atol is None else atol
            error = np.nan_to_num(abs(analytic - numeric), nan=np.inf, posinf=np.inf)
            if (is_wrong := ~(error <= floor + rtol * abs(numeric))).any():
                where = tuple(map(int, np.unravel_index(np.argmax(error), error.shape)))
                raise AssertionError(
                    f"the forward-mode {problem.subject} for {name} is wrong at {is_wrong.sum()} "
                    f"of {error.size} elements of output {output}. The worst is at index {where}: "
                    f"jvp gives {analytic[where]:.8g} and finite differences give "
                    f"{numeric[where]:.8g} (rtol={rtol:g}, atol={floor:.2g})"
                )


def _check(
    problem: _Problem, rng: np.random.Generator, eps: Any, rtol: float | None, atol: float | None
) -> list[Tensor]:
    """Check one order, and return the upstream gradients used."""
    results, pullback = vjp(problem.function, *problem.inputs)
    upstream = [_like(y, rng.standard_normal(y.shape), y.dtype) for y in results]
    gradients = pullback(upstream)
    differences = _Differences(problem, upstream, eps)
    rtol = _tolerance(rtol, [*problem.inputs, *results])
    for index, (name, gradient) in enumerate(zip(problem.names, gradients, strict=True)):
        check = _InputCheck(differences, index, gradient, rtol, atol)
        compared = check.elements(rng)
        wrong = [each for each in compared if each.excess > 1]
        if wrong:
            worst = max(
                wrong, key=lambda each: np.nan_to_num(abs(each.analytic - each.numeric), nan=np.inf)
            )
            where = tuple(map(int, np.unravel_index(worst.position, gradient.shape)))
            raise AssertionError(
                f"the {problem.subject} for {name} is wrong at {len(wrong)} of {len(compared)} "
                f"elements checked. The worst is at index {where}: the backward pass gives "
                f"{worst.analytic:.8g} and finite differences give {worst.numeric:.8g} "
                f"(rtol={rtol:g}, atol={check.atol:.2g})"
            )
    return upstream


def gradcheck(
    f: Callable[..., Any],
    *args: Any,
    order: int = 1,
    argnums: int | Sequence[int] | None = None,
    reference: Callable[..., Any] | None = None,
    eps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    forward: bool = False,
) -> bool:
    """Check the gradients of ``f`` at ``args``, up to ``order``, with a random upstream gradient.

    The backward pass runs in the arguments' own dtype. The differences are taken in float64, of
    ``reference`` if ``f`` cannot run in it. By default every float array is checked. Returns True,
    or raises an ``AssertionError`` that names the input, the worst index and both values.
    With ``forward``, ``nbops.jvp`` is checked too.
    """
    if order < 1:
        raise ValueError(f"gradcheck: order must be 1 or more, got {order}")
    if eps is not None and not eps > 0:
        raise ValueError(f"gradcheck: eps must be above 0, got {eps}")
    rng = np.random.default_rng(seed)
    problem = _first_problem(f, reference or f, args, argnums)
    for reached in range(1, order + 1):
        upstream = _check(problem, rng, eps, rtol, atol)
        if forward:
            _check_forward(problem, rng, eps, rtol, atol)
        problem = _next_problem(problem, upstream, reached + 1)
    return True
