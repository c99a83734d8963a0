"""Running a function and its gradient on every path."""

import numpy as np
import pytest

import nbops
from nbops import ops, passes

PATHS = ["eager", "traced", "decomposed", "static", "emulator"]


@pytest.fixture(params=[*PATHS, pytest.param("compiled", marks=pytest.mark.sweep)])
def run(request):
    """Gives the result, and the gradients for an upstream of ones or the one given."""

    def evaluate(f, *arrays, upstream=None):
        def both(*inputs):
            y, pullback = nbops.vjp(f, *inputs)
            return y, *pullback(ops.ones_like(y) if upstream is None else upstream)

        arrays = [np.asarray(x, getattr(x, "dtype", np.float64)) for x in arrays]
        if request.param in ("static", "compiled"):
            stage = nbops.to_static if request.param == "static" else nbops.compile
            inputs = [nbops.tensor(x, requires_grad=True) for x in arrays]
            with nbops.flags_guard({"prim_all": True}):
                y = stage(f)(*inputs)
                y.backward(np.ones(y.shape) if upstream is None else upstream)
            results = [y, *(x.grad for x in inputs)]
        elif request.param == "emulator":
            results = both(*[nbops.tensor(x, device="emulator") for x in arrays])
        elif request.param == "eager":
            results = both(*arrays)
        else:
            program = nbops.trace(both, *arrays)
            results = (passes.decompose(program) if request.param != "traced" else program)(*arrays)
        return [nbops.tensor(part).numpy() for part in results]

    return evaluate
