"""``einsum``: two operands at a time, each pair as one matrix product."""

import functools
import itertools
import math
import string
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from nbops import dtypes
from nbops.autodiff.dispatch import as_tensor, common_device, operand
from nbops.autodiff.tensor import Tensor
from nbops.ir import dims
from nbops.ir.dims import Dim, Shape
from nbops.ops.common import narrow
from nbops.ops.products import matmul
from nbops.ops.shapes.diagonals import diagonal

#: A letter, or for the axes of an ellipsis their positions from its end: -1, -2 and so on.
Labels = tuple[Hashable, ...]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order of NumPy's sublists
_UNKNOWN_SIZE = 64  # stands for a symbolic size when the order of the products is chosen


class Term(NamedTuple):
    """An array with a label for each axis."""

    array: Tensor
    labels: Labels

    def sizes(self, labels: Labels) -> Shape:
        return tuple(self.array.shape[self.labels.index(label)] for label in labels)

    def ordered(self, labels: Labels) -> Tensor:
        return self.array.transpose(tuple(map(self.labels.index, labels)))

    def summed(self, kept: Collection[Hashable]) -> "Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        if not axes:
            return self
        return Term(self.array.sum(axes, self.array.dtype), _among(self.labels, kept))


def _among(labels: Labels, chosen: Collection[Hashable]) -> Labels:
    return tuple(label for label in labels if label in chosen)


def contract(a: Term, b: Term, kept: Collection[Hashable]) -> Term:
    """The product of two terms of one dtype, summed over the labels that are not kept."""
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    shared = _among(a.labels, b.labels)
    batch, inner = _among(shared, kept), _among(shared, {*shared} - {*kept})
    rows, columns = (_among(x.labels, {*x.labels} - {*shared}) for x in (a, b))
    left, right = (
        x.ordered(batch + first + second).reshape(
            *x.sizes(batch), math.prod(x.sizes(first)), math.prod(x.sizes(second))
        )
        for x, first, second in ((a, rows, inner), (b, inner, columns))
    )
    product = narrow(matmul(left, right), left.dtype) if inner else left * right
    return Term(product.reshape(a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)


def of_one_type(arrays: Sequence[Any], name: str) -> list[Tensor]:
    """Operands as Tensors of their common dtype, on their common device."""
    arrays = list(map(operand, arrays))
    dtype = functools.reduce(dtypes.promote, [x.dtype for x in arrays])
    device = common_device(name, arrays)
    return [narrow(as_tensor(x, device).to(device), dtype) for x in arrays]


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    def text(sublist: Any) -> str:
        if not all(item is Ellipsis or 0 <= item < len(_LETTERS) for item in sublist):
            raise ValueError(f"einsum: labels must be from 0 to {len(_LETTERS) - 1}, got {sublist}")
        return "".join("..." if item is Ellipsis else _LETTERS[item] for item in sublist)

    subscripts = ",".join(map(text, arguments[1::2]))
    if len(arguments) % 2:
        return f"{subscripts}->{text(arguments[-1])}", arguments[:-1:2]
    return subscripts, arguments[::2]


def _labels(text: str, ndim: int, whose: str) -> Labels:
    before, ellipsis, after = text.partition("...")
    if any(letter not in _LETTERS for letter in before + after):
        raise ValueError(f"einsum: {text!r} should be letters, with at most one '...'")
    spare = ndim - len(before + after)
    if spare < 0 or (spare and not ellipsis):
        raise ValueError(f"einsum: {text!r} does not fit the {ndim} dimensions of {whose}")
    return *before, *range(-spare, 0), *after


def _result_labels(text: str | None, terms: Sequence[Term]) -> Labels:
    counts = Counter(label for term in terms for label in term.labels)
    once = sorted(x for x, count in counts.items() if isinstance(x, str) and count == 1)
    text = "..." + "".join(once) if text is None else text
    ndim = len(text.replace("...", "")) + sum(isinstance(label, int) for label in counts)
    labels = _labels(text, ndim, "the result")
    if len({*labels}) != len(labels) or not {*labels} <= counts.keys():
        raise ValueError(f"einsum: the result {text!r} repeats a label, or has one no operand has")
    return labels


def _without_repeats(term: Term) -> Term:
    for label, count in Counter(term.labels).items():
        for _ in range(count - 1):
            first = term.labels.index(label)
            second = term.labels.index(label, first + 1)
            reason = f"einsum: the axes {label!r} of shape {term.array.shape} should be equal"
            dims.require(term.array.shape[first], "equals", term.array.shape[second], reason)
            rest = [x for axis, x in enumerate(term.labels) if axis not in (first, second)]
            term = Term(diagonal(term.array, 0, first, second), (*rest, label))
    return term


def _sizes(terms: Sequence[Term]) -> dict[Hashable, Dim]:
    """An axis of size 1 broadcasts."""
    sizes: dict[Hashable, Dim] = {}
    for term in terms:
        for label, size in zip(term.labels, term.array.shape, strict=True):
            known = sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
            name = label if isinstance(label, str) else "..."
            if size != 1:
                dims.require(size, "equals", known, f"einsum: the sizes of {name!r} differ")
    return sizes


def _without_stretched(term: Term, sizes: dict[Hashable, Dim]) -> Term:
    pairs = zip(term.labels, term.array.shape, strict=True)
    labels = tuple(label for label, size in pairs if size != 1 or sizes[label] == 1)
    return term if labels == term.labels else Term(term.array.reshape(term.sizes(labels)), labels)


def _contract_cheapest(terms: list[Term], result: Labels, sizes: dict[Hashable, Dim]) -> list[Term]:
    """Greedily: the pair that has the smallest product."""

    def others(pair: tuple[int, int]) -> list[Term]:
        return [term for position, term in enumerate(terms) if position not in pair]

    def kept(pair: tuple[int, int]) -> set[Hashable]:
        needed = {*result, *(label for term in others(pair) for label in term.labels)}
        return needed & {*terms[pair[0]].labels, *terms[pair[1]].labels}

    def elements(pair: tuple[int, int]) -> int:
        return math.prod(n if type(n) is int else _UNKNOWN_SIZE for n in map(sizes.get, kept(pair)))

    pair = min(itertools.combinations(range(len(terms)), 2), key=elements)
    return [contract(terms[pair[0]], terms[pair[1]], kept(pair)), *others(pair)]


def einsum(*operands: Any, optimize: Any = False) -> Tensor:
    """NumPy's ``einsum``, by ``matmul``. It chooses its own order, whatever ``optimize`` is."""
    if len(operands) < 2:
        raise ValueError("einsum needs subscripts and at least one array")
    is_text = isinstance(operands[0], str)
    subscripts, arrays = (operands[0], operands[1:]) if is_text else _from_sublists(operands)
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(arrays):
        raise ValueError(f"einsum: {subscripts!r} has {len(texts)} operands, got {len(arrays)}")
    terms = [
        Term(x, _labels(text, x.ndim, f"operand {position}"))
        for position, (text, x) in enumerate(zip(texts, of_one_type(arrays, "einsum"), strict=True))
    ]
    result = _result_labels(output if arrow else None, terms)
    terms = list(map(_without_repeats, terms))
    sizes = _sizes(terms)
    terms = [_without_stretched(term, sizes) for term in terms]
    while len(terms) > 1:
        terms = _contract_cheapest(terms, result, sizes)
    y = terms[0].summed(result).ordered(result)
    return y if len(arrays) == 1 else y.copy()
