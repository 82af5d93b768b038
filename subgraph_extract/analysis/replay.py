"""Runs a model's tape a stretch at a time, so that many batches can wait at one layer."""

from __future__ import annotations

from collections import ChainMap
from typing import Any

from torch import Tensor

from ..errors import ExtractionError
from ..graph.interpreter import Cursor, Interpreter, Values, evaluate, run_node
from ..graph.node import Node, Tape, ancestors


class Replay:
    def __init__(self, tape: Tape, layers: list[Node]) -> None:
        self.tape = tape
        self.edited: dict[Node, dict[str, Any]] = {}
        """Other weights and biases, for some layers."""
        written = {base for node in tape.nodes if node.depends for base in node.writes}
        needed = ancestors(
            [*tape.outputs, *layers], lambda n: not n.depends and n.base not in written
        )
        if hidden := next((node for node in (*needed, *tape.guards) if node.opaque), None):
            raise ExtractionError(f"{hidden.name!r} cannot be replayed: {hidden.opaque}.")
        fixed = [n for n in needed if not n.depends and n.base not in written]
        self._constants = {node.index: evaluate(node) for node in fixed}
        live = [n for n in needed if n.kind != "input" and n.index not in self._constants]
        self._interpreter = Interpreter(live, tape.outputs)

    def start(self, inputs: list[Tensor]) -> Cursor:
        pairs = zip(self.tape.inputs, inputs, strict=True)
        return Cursor({node.index: x.detach().clone() for node, x in pairs})

    def input(self, cursor: Cursor, layer: Node) -> Tensor | None:
        """Run up to a layer, and return what it is about to get. `None` if it is not next."""
        self._advance(cursor, layer.index)
        if not self._interpreter.is_next(layer, cursor):
            return None
        return ChainMap(cursor.values, self._constants)[layer.args[0].index]

    def output(self, cursor: Cursor, layer: Node) -> Tensor | None:
        """Run a layer, and return its result before any batch norm."""
        if self.input(cursor, layer) is None:
            return None
        return self._advance(cursor, layer.index + 1)

    def finish(self, cursor: Cursor) -> list[Tensor]:
        self._advance(cursor, len(self.tape.nodes))
        outputs = [cursor.values[node.index] for node in self.tape.outputs if node.depends]
        return [y for y in outputs if isinstance(y, Tensor) and y.is_floating_point()]

    def _advance(self, cursor: Cursor, stop: int) -> Any:
        return self._interpreter.run(cursor, self._compute, stop)

    def _compute(self, node: Node, live: Values) -> Any:
        values: Any = ChainMap(live, self._constants)
        if node.op is None:
            return node.value.clone()
        if node in self.edited:
            op, edited = node.op, self.edited[node]
            return run_node(node, values, lambda *args, **kwargs: op(*args, **kwargs | edited))
        return run_node(node, values)
