"""Rewriting the chains of a graph into calls of our ops."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from nbops.interop.torch import layers
from nbops.interop.torch.calls import arguments, example_of, kind_of
from nbops.interop.torch.chains import Chain, Chains, geometry_of
from nbops.interop.torch.formats import restore_formats

_OF_A_NORM = ("input", "running_mean", "running_var", "weight", "bias", "momentum", "eps")


def rewrite(module: fx.GraphModule, chains: Chains) -> None:
    """Our kernels also take the convolution before a chain, and the batch norm after one."""
    rewriter = _Rewriter(module.graph, chains)
    for chain in chains.found:
        rewriter.fuse(chain)
    rewriter.finish()


class _Rewriter:
    """New nodes read the old ones, which give way to them at the end."""

    def __init__(self, graph: fx.Graph, chains: Chains) -> None:
        self._graph, self._chains = graph, chains
        self._norms: dict[fx.Node, fx.Node] = {}  # the call that takes the statistics of each
        self._results: dict[fx.Node, fx.Node] = {}
        self._absorbed: set[fx.Node] = set()

    def fuse(self, chain: Chain) -> None:
        terms = *map(self._norm, chain.norms), *filter(None, [chain.residual])
        self._absorbed |= {*chain.norms, *filter(None, [chain.add]), chain.relu}
        activation, readers = kind_of(chain.relu), self._chains.readers(chain.relu)
        if chain.conv is None:
            self._results[chain.relu] = self._call(chain.relu, layers.activate, terms, activation)
            return
        keep = len(readers) > 1
        call = self._convolve(chain.conv, terms, readers[0], activation=activation, keep=keep)
        if keep:
            self._results[chain.relu] = self._call(readers[0], operator.getitem, call, 2)

    def finish(self) -> None:
        for norm in list(self._norms):
            conv = arguments(norm)["input"]
            is_left = kind_of(conv) == "conv2d" and conv not in self._results
            if is_left and self._chains.norm_after(conv):
                self._convolve(conv, (arguments(conv)["input"],), conv)
        for norm in self._norms.keys() - self._absorbed:
            self._results[norm] = self._call(norm, layers.normalise, self._norms[norm])
        written = {old for old in self._chains.nodes if self._chains.effects.later_writers(old)}
        for old, new in self._results.items():
            new.meta["example_value"] = example_of(old)
            old.replace_all_uses_with(new)
        for old in reversed(self._chains.nodes):
            if old in self._absorbed or old in self._results:
                self._graph.erase_node(old)
        written = {self._results.get(node, node) for node in written}
        restore_formats(self._graph, set(self._results.values()), written)

    def _norm(self, norm: fx.Node) -> fx.Node:
        if norm not in self._norms:
            given = arguments(norm)
            self._norms[norm] = self._call(norm, layers.batch_norm, *map(given.get, _OF_A_NORM))
        return self._norms[norm]

    def _convolve(self, conv: fx.Node, terms: Any, before: fx.Node, **options: Any) -> fx.Node:
        given, norm = arguments(conv), self._chains.norm_after(conv)
        bias = None if norm else given["bias"]
        settings = geometry_of(conv), example_of(conv).dtype, given["groups"]
        options["with_moments"] = norm is not None
        call = self._call(
            before, layers.convolve, terms, given["weight"], bias, *settings, **options
        )
        self._results[conv] = self._call(before, operator.getitem, call, 0)
        if norm:
            moments = self._call(before, operator.getitem, call, 1)
            self._norm(norm).kwargs = {"moments": moments, "offset": given["bias"]}
        return call

    def _call(
        self, before: fx.Node, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        with self._graph.inserting_before(before):
            return self._graph.call_function(function, args, kwargs)
