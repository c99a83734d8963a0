"""The backend of ``torch.compile(model, backend="nbops")``."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from nbops.interop.torch.chains import Chains
from nbops.interop.torch.effects import subgraphs
from nbops.interop.torch.rewriting import rewrite

_USAGE = 'options={"inductor": True}, or a dict of Inductor\'s own options in place of True'


def compile_graph(
    module: fx.GraphModule, examples: list[Any], mode: Any = None, options: Any = None
) -> Callable[..., Any]:
    """Fuse the chains. The rest runs op by op, or through Inductor if ``options`` say so."""
    options = options or {}
    inductor = options.get("inductor", False)
    if mode or options.keys() - {"inductor"} or not isinstance(inductor, bool | dict):
        given = f"mode={mode!r}" if mode else f"options={options}"
        raise ValueError(f"the nbops backend takes only {_USAGE}; got {given}")
    for graph in list(graphs_of(module)):
        rewrite(graph, Chains(graph))
        if inductor is False:
            _checkpoint_as_written(graph)
        graph.graph.lint()
        graph.recompile()
    if inductor is False:
        return module.forward
    return torch._inductor.compile(module, examples, {} if inductor is True else inductor)


def graphs_of(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """The graph, and those that it checkpoints. Each comes before those inside it."""
    yield module
    for node in _checkpoints(module):
        yield from graphs_of(*subgraphs(module, node))


def _checkpoints(module: fx.GraphModule) -> list[fx.Node]:
    tag = torch.ops.higher_order.tag_activation_checkpoint
    return module.graph.find_nodes(op="call_function", target=tag)


def _checkpoint_as_written(module: fx.GraphModule) -> None:
    """Dynamo's stand-in counts on a compiler: run as it is, it would draw new random numbers."""
    for node in _checkpoints(module):
        with module.graph.inserting_before(node):
            node.replace_all_uses_with(
                module.graph.call_function(_recomputed, node.args, node.kwargs)
            )
        module.graph.erase_node(node)


def _recomputed(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Dynamo made arguments of the buffers too, which ``checkpoint`` would not let change."""
    places = [i for i, x in enumerate(args) if getattr(x, "requires_grad", False)]
    others = [None if i in places else x for i, x in enumerate(args)]

    def run(*tensors: torch.Tensor) -> Any:
        given = dict(zip(places, tensors, strict=True))
        return body(*(given.get(i, x) for i, x in enumerate(others)))

    if context := body.meta.get("_checkpoint_context_fn"):
        options["context_fn"] = context
    return checkpoint(run, *(args[i] for i in places), **{"use_reentrant": False, **options})
