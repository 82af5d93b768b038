"""Copies of the tensors at the edges of layers and modules, from a run of the source itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..frontends import observe
from ..ir.node import Depends
from ..ir.program import Program
from ..ir.selection import select

Tensors = Tensor | tuple[Tensor, ...]
Tapped = dict[str, tuple[Tensors, Tensors]]


class Taps:
    """A name is a layer's, or else a module's. That has the inputs and outputs of its region."""

    def __init__(self, program: Program, names: Iterable[str], batchnorm: str) -> None:
        self.edges = {name: _edges(program, name, batchnorm) for name in names}

    def run(self, source: nn.Module, inputs: Any) -> tuple[Tapped, list[str]]:
        """What entered and left each one that ran, and the route: all the activations' names."""
        wanted = {name for edges in self.edges.values() for edge in edges for name in edge}
        seen, tape = observe(source, inputs, wanted)

        def tensors(edge: list[str]) -> Tensors:
            return seen[edge[0]] if len(edge) == 1 else tuple(seen[name] for name in edge)

        tapped = {
            name: (tensors(entering), tensors(leaving))
            for name, (entering, leaving) in self.edges.items()
            if seen.keys() >= {*entering, *leaving}
        }
        return tapped, [node.name for node in tape.nodes if node.depends is Depends.DATA]


def _edges(program: Program, name: str, batchnorm: str) -> tuple[list[str], list[str]]:
    """The names of the nodes."""
    if name in program.matches or name not in program.tape.calls:
        match = program.match(name)
    else:
        selection = select(program, [name], [name])
        if (single := selection.single_layer()) is None:
            inputs = (selection.inputs | selection.sized_inputs).values()
            return [node.name for node in inputs], [n.name for n in selection.outputs.values()]
        match = single
    return [match.input.name], [match.output(batchnorm).name]
