"""Copies of the tensors at the edges of layers, from a run of the source itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..frontends import observe
from ..graph.node import Depends
from ..matching.program import Program

Tapped = dict[str, tuple[Tensor, Tensor]]


class Taps:
    def __init__(self, program: Program, names: Iterable[str], batchnorm: str) -> None:
        matches = {name: program.match(name) for name in names}
        self.edges = {name: (m.input.name, m.output(batchnorm).name) for name, m in matches.items()}

    def run(self, source: nn.Module, inputs: Any) -> tuple[Tapped, list[str]]:
        """What entered and left each layer that ran, and the route: all the activations' names."""
        wanted = {end for edge in self.edges.values() for end in edge}
        seen, tape = observe(source, inputs, wanted)
        ran = {name: edge for name, edge in self.edges.items() if seen.keys() >= set(edge)}
        route = [node.name for node in tape.nodes if node.depends is Depends.DATA]
        return {name: (seen[x], seen[y]) for name, (x, y) in ran.items()}, route
