"""Saying what the backend fuses in a model, what it does not, and why."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from tabulate import tabulate
from torch import fx, nn

from nbops.interop.torch.backend import graphs_of
from nbops.interop.torch.calls import kind_of, layer_of
from nbops.interop.torch.chains import Chains


@dataclass(repr=False)
class Report:
    """A pair for each call of a batch norm: its name, then its convolution's or the reason."""

    fused: list[tuple[str, str]] = field(default_factory=list)
    unfused: list[tuple[str, str]] = field(default_factory=list)
    graphs: int = 0  # that the call ran

    def __repr__(self) -> str:
        count, graphs = len(self.fused) + len(self.unfused), "graph" + "s" * (self.graphs != 1)
        parts = [f"{len(self.fused)} of {count} batch norms are fused, in {self.graphs} {graphs}."]
        for rows, heading in ((self.fused, "into"), (self.unfused, "because")):
            if rows:
                title = "Fused" if rows is self.fused else "Not fused"
                parts.append(tabulate(rows, (title, heading), disable_numparse=True))
        return "\n\n".join(parts)


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """What ``torch.compile(model, backend="nbops")`` does for a call with these arguments.

    The model runs forward once, on PyTorch's kernels. Its buffers and PyTorch's random state are
    then put back. Print the result.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain takes a torch.nn.Module, got {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # of one that is compiled already
    report, in_graphs = Report(), Counter[str]()

    def record(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        findings = list(_findings(module))

        def run(*inputs: Any) -> Any:
            report.graphs += 1
            for norm, conv, reason in findings:
                (report.unfused if reason else report.fused).append((norm, reason or conv))
            before, results = _batches_seen(model), module.forward(*inputs)
            in_graphs.update(_batches_seen(model) - before)
            return results

        return run

    with _state_kept(model):
        before = _batches_seen(model)
        torch.compile(model, backend=record, dynamic=False, isolate_recompiles=True)(
            *args, **kwargs
        )
        missed = _batches_seen(model) - before - in_graphs
    report.unfused += [(name, "Dynamo left it out of every graph") for name in missed.elements()]
    return report


def _batches_seen(model: nn.Module) -> Counter[str]:
    counts = ((name, getattr(x, "num_batches_tracked", None)) for name, x in model.named_modules())
    return Counter({name: int(count) for name, count in counts if count is not None})


@contextlib.contextmanager
def _state_kept(model: nn.Module) -> Iterator[None]:
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    values = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng({x.device for x in model.parameters() if x.is_cuda}):
            yield
    finally:
        for module, own in buffers:
            module._buffers.update(own)
        for buffer, value in values:
            buffer.data.copy_(value)


def _findings(module: fx.GraphModule) -> Iterator[tuple[str, str, str | None]]:
    read = {graph: Chains(graph) for graph in graphs_of(module)}
    convs = {
        norm: each.conv for chains in read.values() for each in chains.found for norm in each.norms
    }
    for graph in module.modules():
        nodes = graph.graph.nodes if isinstance(graph, fx.GraphModule) else ()
        for norm in (node for node in nodes if kind_of(node) == "batch_norm"):
            if conv := convs.get(norm):
                yield layer_of(norm), layer_of(conv), None
            elif graph in read:
                yield layer_of(norm), "", read[graph].reasons[norm]
            else:
                yield (
                    layer_of(norm),
                    "",
                    "it is inside torch.cond, an autograd.Function or the like",
                )
