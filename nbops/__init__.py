"""Tensor-core GPU kernels in pure Python, and the small stack needed to trust them."""

import importlib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from nbops import flags, version
from nbops.flags import flags_guard, get_flags, set_flags

if TYPE_CHECKING:
    from nbops import benchmark, emulator, interop, isa, kernels, nn, ops, passes, testing
    from nbops.autodiff.custom import custom_vjp, define_op
    from nbops.autodiff.functional import grad, value_and_grad, vjp
    from nbops.autodiff.state import no_grad
    from nbops.autodiff.tensor import Tensor, tensor
    from nbops.autodiff.tracing import trace
    from nbops.autodiff.traits import has_custom_vjp
    from nbops.compiler import compile
    from nbops.compiler.static import to_static
    from nbops.emulation.session import emulate
    from nbops.ir import Program, Spec
    from nbops.runtime.arrays import empty_like
    from nbops.runtime.pools import free_memory
    from nbops.runtime.profiling import profile
    from nbops.transforms.batching import vmap
    from nbops.transforms.derivatives import hessian, hvp, jacobian, jvp
    from nbops.transforms.recomputation import checkpoint
    from nbops.user_kernels.autotune import autotune
    from nbops.user_kernels.kernel import kernel

__version__ = version.RELEASE

__all__ = [
    "Program",
    "Spec",
    "Tensor",
    "autotune",
    "benchmark",
    "checkpoint",
    "compile",
    "custom_vjp",
    "define_op",
    "empty_like",
    "emulate",
    "emulator",
    "flags_guard",
    "free_memory",
    "get_flags",
    "grad",
    "has_custom_vjp",
    "hessian",
    "hvp",
    "interop",
    "isa",
    "jacobian",
    "jvp",
    "kernel",
    "kernels",
    "nn",
    "no_grad",
    "ops",
    "passes",
    "profile",
    "set_flags",
    "tensor",
    "testing",
    "to_static",
    "trace",
    "value_and_grad",
    "vjp",
    "vmap",
]

# Everything loads on first use, so that ``import nbops`` costs next to nothing. A public
# name that is not listed here is a subpackage.
_HOMES = {
    "Program": "ir",
    "Spec": "ir",
    "Tensor": "autodiff.tensor",
    "autotune": "user_kernels.autotune",
    "checkpoint": "transforms.recomputation",
    "compile": "compiler",
    "custom_vjp": "autodiff.custom",
    "define_op": "autodiff.custom",
    "empty_like": "runtime.arrays",
    "emulate": "emulation.session",
    "free_memory": "runtime.pools",
    "grad": "autodiff.functional",
    "has_custom_vjp": "autodiff.traits",
    "hessian": "transforms.derivatives",
    "hvp": "transforms.derivatives",
    "jacobian": "transforms.derivatives",
    "jvp": "transforms.derivatives",
    "kernel": "user_kernels.kernel",
    "no_grad": "autodiff.state",
    "profile": "runtime.profiling",
    "tensor": "autodiff.tensor",
    "to_static": "compiler.static",
    "trace": "autodiff.tracing",
    "value_and_grad": "autodiff.functional",
    "vjp": "autodiff.functional",
    "vmap": "transforms.batching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        if name in __all__ or name == "errors":
            return importlib.import_module(f"nbops.{name}")
        raise AttributeError(f"module 'nbops' has no attribute {name!r}")
    if _HOMES[name].startswith("autodiff"):
        importlib.import_module("nbops.ops")  # it registers the built-in ops
    found = globals()[name] = getattr(importlib.import_module(f"nbops.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _known_ops() -> Collection[str]:
    """The names of all ops, which load only if a name must be checked."""
    importlib.import_module("nbops.ops.numpy_functions.table")
    return importlib.import_module("nbops.ir").REGISTRY


flags.known_ops = _known_ops
