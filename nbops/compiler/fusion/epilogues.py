"""Epilogue fusion: moving a bias and an activation into the matmul before them."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nbops import ops
from nbops.autodiff.rules import untraced
from nbops.autodiff.tensor import Tensor
from nbops.autodiff.tracing import trace
from nbops.compiler.fusion.fusing import only_kernel
from nbops.compiler.fusion.kernel import FusedKernel
from nbops.dtypes import FLOAT32, FLOAT64, is_float
from nbops.ir import REGISTRY, Node, Op, Program, Spec, Value, dims
from nbops.passes import decompose
from nbops.passes.rewriting import rewrite
from nbops.runtime.devices import CPU, Array, Device

#: The composites among the activations, which must be matched before they are decomposed.
COMPOSITES = ("relu", "gelu", "silu")

_THIN = 1 << 16  # the product of a matmul's two smallest sizes, up to which ours beats BLAS
_LONGEST_FUSED_DOT = 1024


def _tanh(x: Any) -> Any:
    return math.tanh(x)


def _sigmoid(x: Any) -> Any:
    one = type(x)(1)  # a bare literal would make the arithmetic float64
    return one / (one + math.exp(-x))


def _silu(x: Any) -> Any:
    return x / (type(x)(1) + math.exp(-x))


def _gelu_tanh(x: Any) -> Any:
    half = type(x)(0.5)
    inner = type(x)(0.7978845608028654) * (x + type(x)(0.044715) * x * x * x)
    return x * (half + half * math.tanh(inner))


# For each, the op and what ``kernels.gemm`` is given.
_ACTIVATIONS: dict[str | None, tuple[Callable[[Any], Any], Any]] = {
    None: (lambda x: x, None),
    "relu": (ops.relu, "relu"),
    "gelu": (ops.gelu, "gelu"),
    "gelu_tanh": (functools.partial(ops.gelu, approximate="tanh"), _gelu_tanh),
    "silu": (ops.silu, _silu),
    "tanh": (ops.tanh, _tanh),
    "sigmoid": (ops.sigmoid, _sigmoid),
}


def _finished(activation: str | None, product: Tensor, *bias: Any) -> Tensor:
    return _ACTIVATIONS[activation][0](product + bias[0] if bias else product)


def _gemm(device: Device, a: Array, b: Array, *bias: Array, activation: str | None) -> Array:
    if device is CPU:
        return untraced(lambda: _finished(activation, ops.matmul(a, b), *bias))()._data
    from nbops import kernels

    vector = bias[0].reshape(-1) if bias else None
    return kernels.gemm(a, b, vector, activation=_ACTIVATIONS[activation][1], device=device.name)


GEMM = Op(
    "gemm",
    infer=lambda a, b, *bias, activation: REGISTRY["matmul"].infer(a, b),
    forward=_gemm,
    on_cpu=functools.partial(_gemm, CPU),
)


def is_thin_product(node: Node) -> bool:
    """Whether a CPU matmul is thin enough for generated code to beat BLAS."""
    if node.op is not GEMM and node.op is not REGISTRY["matmul"]:
        return False
    a, b, *_ = node.inputs
    if a.device is not CPU or a.dtype not in (FLOAT32, FLOAT64):
        return False
    rows = a.shape[:-1] if b.ndim == 2 else a.shape[-2:-1]
    known = sorted(
        math.prod(x) for x in (rows, b.shape[-2:-1], b.shape[-1:]) if dims.is_concrete(x)
    )
    return len(known) >= 2 and known[0] * known[1] <= _THIN


@functools.cache
def epilogue_kernel(activation: str | None, has_bias: bool, dtype: np.dtype) -> FusedKernel:
    """The epilogue as a kernel that reads the product, and then the bias."""
    specs = [Spec((2,), dtype)] * (1 + has_bias)
    program = trace(functools.partial(_finished, activation), *specs)
    return only_kernel(decompose(program).pruned())


def fuse_epilogues(program: Program, blacklist: tuple[str, ...]) -> Program:
    """Fuse each matmul with the bias and activation after it, if nothing else reads between."""
    consumers, results = program.consumers(), set(program.outputs)

    def only_reader(node: Node) -> Node | None:
        readers = consumers.get(node.outputs[0], ())
        return readers[0] if len(readers) == 1 and node.outputs[0] not in results else None

    replaced: dict[int, Node | None] = {}
    for product in program.nodes:
        if not _takes_epilogue(product):
            continue
        chain, inputs = [product], product.inputs
        if (add := only_reader(product)) and (bias := _bias(product.outputs[0], add)):
            chain, inputs = [product, add], (*inputs, bias)
        reader = only_reader(chain[-1])
        activation = _activation(reader) if reader and reader.name not in blacklist else None
        if reader and activation:
            chain.append(reader)
        if len(chain) > 1 and id(chain[1]) not in replaced:
            replaced.update(dict.fromkeys(map(id, chain)))
            attrs = {"activation": activation}
            replaced[id(chain[-1])] = Node(GEMM, inputs, chain[-1].outputs, attrs)
    nodes = tuple(filter(None, (replaced.get(id(node), node) for node in program.nodes)))
    return replace(program, nodes=nodes, source=program.source or program)


def _takes_epilogue(node: Node) -> bool:
    result = node.outputs[0]
    if node.op is not REGISTRY["matmul"] or not is_float(result.dtype):
        return False
    return result.device is not CPU or is_thin_product(node)


def _bias(product: Value, reader: Node) -> Value | None:
    if reader.op is not REGISTRY["add"] or reader.outputs[0].shape != product.shape:
        return None
    other = reader.inputs[reader.inputs[0] is product]
    is_row = other.shape[-1:] == product.shape[-1:] and all(x == 1 for x in other.shape[:-1])
    return other if is_row else None


def _activation(node: Node) -> str | None:
    name = "gelu_tanh" if node.attrs.get("approximate") == "tanh" else node.name
    return name if node.op.builtin and name in _ACTIVATIONS else None


def expand_degenerate_products(program: Program) -> Program:
    """Rewrite CPU outer products and short matrix-vector ones as ops that can fuse."""

    def is_degenerate(node: Node) -> bool:
        is_matmul = node.op is REGISTRY["matmul"]
        return is_matmul and is_thin_product(node) and 1 in node.inputs[1].shape[-2:]

    def expand(node: Node, tensor: Callable[[Value], Tensor]) -> list[Tensor] | None:
        if not is_degenerate(node):
            return None
        a, b = map(tensor, node.inputs)
        if a.shape[-1] == 1:
            return [a * b]
        is_short = type(a.shape[-1]) is int and a.shape[-1] <= _LONGEST_FUSED_DOT
        return [ops.sum(a * b.mT, -1, keepdims=True)] if is_short else None

    return rewrite(program, expand) if any(map(is_degenerate, program.nodes)) else program
