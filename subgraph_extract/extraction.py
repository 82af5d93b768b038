"""`trace`, and the calls that cut modules out of what it returns."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .errors import ExtractionError, check_choice, check_names
from .frontends import lower
from .frontends.models import as_module, is_a
from .graph.node import Depends, Tape
from .graph.program import evaluate
from .matching import regions
from .matching.layers import Layer, Match, find_layers
from .matching.names import Names
from .modules.block import Block
from .modules.build import BATCHNORM_MODES, build_block, build_region
from .report import Report

if TYPE_CHECKING:
    import networkx


class Graph:
    """A snapshot of what a model computes. Make one with `trace`, and pass it as the model."""

    def __init__(self, tape: Tape, source: nn.Module | None) -> None:
        self._tape, self._source = tape, source
        self._matches, self.skipped = find_layers(tape)
        """`skipped` gives the reason for each call that has weights but is not a layer."""

    @property
    def layers(self) -> list[Layer]:
        """In execution order."""
        return [match.layer for match in self._matches.values()]

    def to_networkx(self) -> networkx.DiGraph[str]:
        """The nodes by name, with `kind`, `module`, `shape` and `constant`, and their edges."""
        import networkx

        graph: networkx.DiGraph[str] = networkx.DiGraph()
        for node in self._tape.nodes:
            if node.op is not None or node.depends or self._tape.users[node.index]:
                constant = node.depends is not Depends.DATA
                facts = {"kind": node.kind, "module": node.call, "shape": node.shape}
                graph.add_node(node.name, constant=constant, **facts)
                graph.add_edges_from((source.name, node.name) for source in node.inputs)
        return graph

    def to_dict(self) -> dict[str, Any]:
        return self._report().to_dict()

    def __repr__(self) -> str:
        return repr(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()

    def __getstate__(self) -> dict[str, Any]:
        return {"tape": self._tape}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Graph.__init__(self, state["tape"], None)

    @functools.cached_property
    def _names(self) -> Names:
        return Names(self._tape, self._matches)

    def _report(self) -> Report:
        return Report(map(_row, self._matches.values()), self.skipped)


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Nearly all that a recording allocates stays alive, so collecting only costs time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def trace(model: Any, example_inputs: Any = None, *, nncf_graph: Any = None) -> Graph:
    """Read a model once, as it computes in eval mode. Later changes to it do not show."""
    graph = view(model, example_inputs, nncf_graph)
    if graph is not model:
        _own_values(graph._tape)
    return graph


@_without_gc()
def extract_layers(
    model: Any, example_inputs: Any = None, *, batchnorm: str = "frozen"
) -> dict[str, Block]:
    """A standalone block for each layer, by name, in execution order."""
    check_choice("batchnorm", batchnorm, BATCHNORM_MODES)
    graph = view(model, example_inputs)
    consume = graph is not model
    return {name: build_block(match, batchnorm, consume) for name, match in graph._matches.items()}


def extract_model(
    model: Any,
    input_nodes: list[str],
    output_nodes: list[str],
    *,
    example_inputs: Any = None,
    batchnorm: str = "frozen",
) -> nn.Module:
    """The module from the tensors entering `input_nodes` to those leaving `output_nodes`.

    It is a `Block` when that is one layer. Several outputs come out as a tuple.
    """
    check_choice("batchnorm", batchnorm, BATCHNORM_MODES)
    names = check_names("input_nodes", input_nodes), check_names("output_nodes", output_nodes)
    graph = view(model, example_inputs)
    starts, stops = ([graph._names.resolve(name) for name in end] for end in names)
    inputs, outputs = regions.ends(starts, stops)
    span = min(call.start for call in starts), max(call.stop for call in stops)
    if len(inputs) == len(outputs) == 1:
        layers = {match.node: name for name, match in graph._matches.items()}
        match = regions.single_layer(graph._tape, inputs[0], outputs[0], layers)
        if match and not regions.branches_around(match, inputs[0], *span):
            return build_block(match, batchnorm)
    cut = regions.cut(graph._tape, inputs, outputs, *span)
    return build_region(cut, graph._matches.values(), batchnorm)


@_without_gc()
def view(model: Any, example_inputs: Any = None, nncf_graph: Any = None) -> Graph:
    """A graph that still shares its constants' memory with the model."""
    if isinstance(model, Graph):
        return model
    if is_a(model, "GraphModelWrapper") and example_inputs is None and nncf_graph is None:
        nncf_graph = model.get_graph()
    module = as_module(model)
    return Graph(lower(module, example_inputs, nncf_graph), module)


def source_of(model: Any) -> nn.Module:
    """The module to run for a model, or for the graph that was traced from it."""
    if not isinstance(model, Graph):
        return as_module(model)
    if model._source is None:
        raise ExtractionError("A copied or unpickled Graph has no model to run. Pass the model.")
    return model._source


def _own_values(tape: Tape) -> None:
    for node in tape.nodes:
        if isinstance(node.value, Tensor) and tape.nodes[node.base].kind == "constant":
            used = tape.users[node.index] and node.op is None
            node.value = node.value.clone() if used else None


def _row(match: Match) -> dict[str, Any]:
    layer = match.layer
    weight, bias = evaluate([match.weight, match.node.kwargs["bias"]])
    return {
        "name": layer.name,
        "kind": layer.kind,
        "input": layer.input_shape,
        "output": layer.output_shape,
        "parameters": weight.numel() + (0 if bias is None else bias.numel()),
        "flops": layer.flops,
        "sparsity": 1 - int(weight.count_nonzero()) / max(weight.numel(), 1),
        "bits": layer.grid and layer.grid.bits,
        "batchnorm": layer.has_batchnorm,
        "note": layer.note,
    }
