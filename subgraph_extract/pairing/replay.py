"""Runs a model's tape a stretch at a time, so that many batches can wait at one layer."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor

from ..errors import ExtractionError, GuardError
from ..graph import ops
from ..graph.interpreter import Cursor, Interpreter, Values, evaluate, run_node
from ..graph.node import Depends, Node, ancestors
from ..matching.program import Program
from .outputs import outputs_of

OnActivation = Callable[[str, Tensor, Callable[[], Tensor]], Tensor]
"""From a quantizer's name, its input and a way to run it, the tensor that goes on."""


class Replay:
    def __init__(self, program: Program, layers: list[Node]) -> None:
        self.tape = tape = program.tape
        self.outputs = outputs_of(tape)
        self.edited: dict[Node, dict[str, Any]] = {}
        """Other weights and biases, for some layers."""
        self.on_activation: OnActivation | None = None
        self._sites = {
            site.node.index: (match.name, site.source)
            for match in program.quantizers.values()
            for site in match.sites
            if match.role == "activation" and site.source is not None
        }
        written = {base for node in tape.nodes if node.depends for base in node.writes}
        results = [output.node for output in self.outputs.values()]
        needed = ancestors([*results, *layers], lambda n: not n.depends and n.base not in written)
        if hidden := next((node for node in (*needed, *tape.guards) if node.opaque), None):
            raise ExtractionError(f"{hidden.name!r} cannot be replayed: {hidden.opaque}.")
        self.constants = {
            n.index: evaluate(n) for n in needed if not n.depends and n.base not in written
        }
        live = [n for n in needed if n.kind != "input" and n.index not in self.constants]
        self.interpreter = Interpreter(list(map(self._holding_source, live)), results)

    def variant(
        self, edited: dict[Node, dict[str, Any]], on_activation: OnActivation | None
    ) -> Self:
        twin = copy.copy(self)
        twin.edited, twin.on_activation = edited, on_activation
        return twin

    def start(self, inputs: list[Tensor]) -> Cursor:
        pairs = zip(self.tape.inputs, inputs, strict=True)
        return Cursor({node.index: x.detach().clone() for node, x in pairs})

    def input(self, cursor: Cursor, layer: Node) -> Tensor | None:
        """Run up to a layer, and return what it is about to get. `None` if it is not next."""
        self.interpreter.run(cursor, self.compute, layer.index)
        if not self.interpreter.is_next(layer, cursor):
            return None
        return ChainMap(cursor.values, self.constants)[layer.args[0].index]

    def output(self, cursor: Cursor, layer: Node) -> Tensor | None:
        """Run a layer, and return its result before any batch norm."""
        if self.input(cursor, layer) is None:
            return None
        return self.interpreter.run(cursor, self.compute, layer.index + 1)

    def peek(self, cursor: Cursor, layer: Node) -> Tensor:
        """The result of the layer that is next. It is kept for when the run goes on."""
        if layer.index not in cursor.values:
            cursor.values[layer.index] = self.compute(layer, cursor.values)
        return cursor.values[layer.index]

    def finish(
        self, cursor: Cursor, compute: Callable[[Node, Values], Any] | None = None
    ) -> list[Tensor]:
        self.interpreter.run(cursor, compute or self.compute)
        return [cursor.values[output.node.index] for output in self.outputs.values()]

    def compute(self, node: Node, live: Values) -> Any:
        if node.index in live:
            return live[node.index]
        values: Any = ChainMap(live, self.constants)
        if node.op is None:
            return node.value.clone()
        if node in self.edited:
            op, edited = node.op, self.edited[node]
            return run_node(node, values, lambda *args, **kwargs: op(*args, **kwargs | edited))
        if self.on_activation is not None and node.index in self._sites:
            name, source = self._sites[node.index]
            return self.on_activation(
                name, values[source.index], functools.partial(run_node, node, values)
            )
        return run_node(node, values)

    def takes(self, inputs: list[Tensor]) -> bool:
        """Whether inputs of the recorded shapes go this way too, if that is quick to tell."""
        if self._guards is None:
            return False
        cursor = Cursor({node.index: x for node, x in zip(self.tape.inputs, inputs, strict=True)})
        try:
            self._guards.run(
                cursor, lambda n, v: run_node(n, v) if n.depends is Depends.DATA else evaluate(n)
            )
        except GuardError:
            return False
        return True

    @functools.cached_property
    def _guards(self) -> Interpreter | None:
        """The branches on values, unless a layer comes before one. A mask's checks have none."""
        guards = [guard for guard in self.tape.guards if guard.depends is Depends.DATA]
        nodes = ancestors(guards, lambda node: node.depends is not Depends.DATA)
        if any(node.kind in ops.LAYERS or (node.writes and node.depends) for node in nodes):
            return None
        return Interpreter([node for node in nodes if node.kind != "input"], [])

    def _holding_source(self, node: Node) -> Node:
        """A quantizer's input stays alive until its last call, for `on_activation`."""
        if node.index not in self._sites:
            return node
        return dataclasses.replace(node, inputs=(*node.inputs, self._sites[node.index][1]))


def unquantized(name: str, x: Tensor, run: Callable[[], Tensor]) -> Tensor:
    """An `OnActivation` that turns each quantizer off."""
    return x.clone()
