"""Finding the units of a forward pass: ReLUs of a batch norm, alone or in a sum."""

from dataclasses import dataclass, field

from nbops.dtypes import UINT8, wide
from nbops.ir import Node, Value
from nbops.kernels.problems import CEILINGS
from nbops.passes.resunit_fusion.graph import Graph, Unfusable, like
from nbops.runtime.devices import CPU


class Norm:
    """A ``batch_norm`` node, with the two further vectors that the kernels hand each other."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.input, self.gamma, self.beta, *given = node.inputs
        self.output = node.outputs[0]
        self.is_training = not given
        self.mean, self.var = given or node.outputs[1:]
        self.inv_std = Value(self.input.shape[-1:], wide(self.input.dtype), self.input.device)
        self.scale = like(self.inv_std)


@dataclass(eq=False)
class ResUnit:
    """A residual unit: ``relu(norm)``, ``relu(norm + residual)`` or ``relu(norm + norm2)``.

    Its ReLU may be a ReLU6.
    """

    relu: Node
    norms: tuple[Norm, ...]
    add: Node | None = None
    residual: Value | None = None
    # What its fused backward asks the forward to keep, or not to.
    mask: Value | None = None
    recomputed_for: tuple[Node, ...] = ()  # readers of its result that will not need it
    picked: dict[int, Value] = field(default_factory=dict)  # by the id of a pool's node

    @property
    def output(self) -> Value:
        return self.relu.outputs[0]

    @property
    def is_capped(self) -> bool:
        return self.relu.name != "relu"

    @property
    def attrs(self) -> dict[str, str]:
        """What tells a fused op which ReLU it is."""
        return {"activation": self.relu.name} if self.is_capped else {}

    @property
    def has_gpu_kernels(self) -> bool:
        """Those that keep activations, masks and a pool's winners, or need no convolution."""
        return self.output.device is not CPU and 0 not in self.output.shape

    def can_fuse(self, pool: Node) -> bool:
        is_pool = pool.name == "max_pool2d" and pool.attrs["window"].tap_dtype == UINT8
        is_plain = self.add is None and not self.is_capped
        return is_pool and is_plain and self.has_gpu_kernels and self.norms[0].is_training


def find_units(graph: Graph) -> list[ResUnit]:
    found: dict[Value, ResUnit] = {}
    for node in graph.nodes:
        if node.name == "batch_norm":
            try:
                unit = _unit_of(graph, node)
                found.setdefault(unit.output, unit)  # a dual unit is found from both its norms
            except Unfusable as reason:
                graph.skip(node, reason)
    return list(found.values())


def _unit_of(graph: Graph, node: Node) -> ResUnit:
    norm = Norm(node)
    if norm.input.ndim != 4:
        raise Unfusable("its input is not a batch of NHWC images")
    reader = graph.only_reader(norm.output, "its result")
    if reader.name in CEILINGS:
        return ResUnit(reader, (norm,))
    if reader.name != "add":
        raise Unfusable(f"its result goes to {reader.name}, not to a ReLU")
    (other,) = (value for value in reader.inputs if value is not norm.output)
    if other.shape != norm.output.shape:
        raise Unfusable("the add after it broadcasts")
    relu = graph.only_reader(reader.outputs[0], "the sum after it")
    if relu.name not in CEILINGS:
        raise Unfusable(f"the sum after it goes to {relu.name}, not to a ReLU")
    second = graph.producer(other, "batch_norm")
    if second is not None and graph.is_private(other):
        return ResUnit(relu, (norm, Norm(second)), reader)
    return ResUnit(relu, (norm,), reader, other)
