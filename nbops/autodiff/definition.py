"""Defining a built-in op: its shape rule, implementation, decomposition and gradient rule."""

import functools
from collections.abc import Sequence
from typing import Any

from nbops.autodiff.rules import Function, Rule, run_decomposition, untraced
from nbops.ir.op import Kind, Op, register
from nbops.runtime.devices import CPU


def define(
    name: str,
    infer: Function,
    forward: Function | None = None,
    *,
    on_cpu: Function | None = None,
    kind: Kind = Kind.OPAQUE,
    decomposition: Function | None = None,
    bare: bool = False,
    vjp: Function | Sequence[Function] | None = None,
    reads: str | Sequence[str] | None = None,
    grad_kernel: Function | None = None,
    **traits: Any,
) -> Op:
    """Register an op, and its ``<name>_grad`` op if it has a rule. See ``Op`` and ``Rule``.

    With no ``forward`` it runs its decomposition: on bare cpu arrays, as a rule does, if ``bare``.
    """
    if forward is None:
        assert decomposition is not None
        forward = untraced(functools.partial(run_decomposition, decomposition, bare))
    on_cpu = on_cpu or functools.partial(forward, CPU)
    op = register(Op(name, infer, forward, on_cpu, kind, decomposition, **traits))
    if vjp is not None or grad_kernel is not None:
        op.rule = Rule(op, vjp, reads, grad_kernel)
        register(op.rule.grad_op)
    return op
