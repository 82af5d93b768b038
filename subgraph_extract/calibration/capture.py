"""Streams what enters and leaves each layer of the source."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..errors import ExtractionError, check_choice, check_names, suggest
from ..extraction import Graph, source_of, view
from ..frontends import observe
from ..frontends.models import named_modules
from ..graph.node import Depends, Tape
from ..modules.build import BATCHNORM_MODES
from .data import Transform, batches

Captured = dict[str, tuple[Tensor, Tensor]]


def capture(
    model: Any,
    data: Any,
    layers: list[str] | None = None,
    *,
    batchnorm: str = "frozen",
    transform: Transform = None,
) -> Iterator[Captured]:
    """For each batch, `{name: (input, output)}`: copies of the tensors at each block's edges.

    `transform` turns an item of `data` into the model's inputs. A layer in a branch that a batch
    does not take is absent from that batch's dict.
    """
    check_choice("batchnorm", batchnorm, BATCHNORM_MODES)
    names = None if layers is None else check_names("layers", layers)
    source = source_of(model)
    return _stream(source, batches(source, data, transform), names, batchnorm)


def _stream(
    model: nn.Module, data: Iterator[Any], names: list[str] | None, batchnorm: str
) -> Iterator[Captured]:
    ends: dict[str, tuple[str, str]] = {}
    route = None
    for batch in data:
        if route is not None:
            seen, tape = observe(model, batch, {end for pair in ends.values() for end in pair})
        if route is None or route != _route(tape):
            ends = _ends(view(model, batch), names, batchnorm)
            seen, tape = observe(model, batch, {end for pair in ends.values() for end in pair})
            route = _route(tape)
        yield {name: (seen[x], seen[y]) for name, (x, y) in ends.items()}


def _route(tape: Tape) -> list[str]:
    return [node.name for node in tape.nodes if node.depends is Depends.DATA]


def _ends(graph: Graph, names: list[str] | None, batchnorm: str) -> dict[str, tuple[str, str]]:
    modules = named_modules(source_of(graph))
    idle = {path for path, m in modules if path not in graph._tape.calls and hasattr(m, "weight")}
    for name in names or ():
        if name in graph.skipped:
            raise ExtractionError(f"{name!r} cannot be captured: {graph.skipped[name]}.")
        if name not in graph._matches and name not in idle:
            raise ExtractionError(f"No layer is named {name!r}. {suggest(name, graph._matches)}")
    return {
        name: (match.input.name, match.output(batchnorm).name)
        for name, match in graph._matches.items()
        if names is None or name in names
    }
