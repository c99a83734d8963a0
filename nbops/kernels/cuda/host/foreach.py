"""Planning launches over many flat tensors. Each list has tensors of one dtype."""

import itertools
from collections.abc import Callable, Sequence

from nbops.dtypes import BOOL, FLOAT32, accumulator
from nbops.kernels.cuda.device import foreach
from nbops.kernels.cuda.device.divisor import ceil_div
from nbops.kernels.cuda.device.monoids import Sums
from nbops.kernels.cuda.device.reduce import Reduce
from nbops.kernels.cuda.host.plan import Plan
from nbops.kernels.cuda.host.views import View

Lists = Sequence[Sequence[View]]

_TENSORS = 64  # whose addresses and sizes fit the 4 KB of a launch's parameters
_WARPS = foreach.THREADS // 32


def _blocks(tensor: View) -> int:
    return ceil_div(tensor.shape[0], foreach.ELEMENTS_PER_BLOCK)


def _add_launches(plan: Plan, name: str, lists: Lists, rule: Callable[..., foreach.Rule]) -> None:
    """``rule`` takes the number of blocks so far, and a launch's share of each list."""
    done = 0
    for first in range(0, len(lists[0]), _TENSORS):
        shares = [each[first : first + _TENSORS] for each in lists]
        spare = _TENSORS - len(shares[0])  # filled up, so that one kernel serves any number
        sizes = (*(tensor.shape[0] for tensor in shares[0]), *[0] * spare)
        *starts, blocks = itertools.accumulate((0, *map(_blocks, shares[0]), *[0] * spare))
        filled = [(*share, *[share[0]] * spare) for share in shares]
        plan.launch(name, foreach.ForEach(rule(done, *filled), sizes, tuple(starts), blocks))
        done += blocks


def plan_convert(plan: Plan, lists: Lists, scalars: Sequence[View]) -> None:
    _add_launches(plan, "convert_each", lists, lambda _, *shares: foreach.Rule(*shares))


def plan_unscale(plan: Plan, lists: Lists, scalars: Sequence[View]) -> View:
    """Returns whether all the results are finite."""
    counts = plan.allocate("overflows", (_WARPS * sum(map(_blocks, lists[0])), 1, 4), FLOAT32)

    def rule(done: int, sources: foreach.Tensors, targets: foreach.Tensors) -> foreach.Rule:
        return foreach.Unscale(sources, targets, scalars[0], counts, _WARPS * done)

    _add_launches(plan, "unscale_each", lists, rule)
    finite = foreach.AllFinite(plan.allocate("finite", (), BOOL))
    plan.launch("unscale_each_reduce", Reduce.of_partials(Sums(1, 4, FLOAT32), counts, finite))
    return finite.flag


def plan_sgd_step(
    plan: Plan, lists: Lists, scalars: Sequence[View], momentum: float, weight_decay: float
) -> None:
    number, (lr, *condition) = accumulator(lists[0][0].dtype).type, scalars
    kind: Callable[..., foreach.Rule] = foreach.ConditionalSgdStep if condition else foreach.SgdStep
    rest = lr, number(momentum), number(weight_decay), bool(weight_decay), *condition
    _add_launches(plan, "sgd_step_each", lists, lambda _, *shares: kind(*shares, *rest))
