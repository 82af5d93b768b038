"""Runs a model's tape a stretch at a time, so that many batches can wait at one layer."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..errors import ExtractionError
from ..graph.node import Node, Tape, ancestors
from ..graph.program import evaluate, last_uses, step


@dataclass
class Cursor:
    """How far one batch has come, and the values that later nodes still need."""

    values: dict[int, Any]
    position: int = 0


class Replay:
    def __init__(self, tape: Tape, layers: list[Node]) -> None:
        self.tape = tape
        self.edited: dict[Node, dict[str, Any]] = {}
        """Other weights and biases, for some layers."""
        written = {base for node in tape.nodes if node.depends for base in node.writes}
        needed = ancestors(
            [*tape.outputs, *layers], lambda n: not n.depends and n.base not in written
        )
        self._nodes = [n for n in needed if n.kind != "input" and (n.depends or n.base in written)]
        if hidden := next((node for node in (*needed, *tape.guards) if node.opaque), None):
            raise ExtractionError(f"{hidden.name!r} cannot be replayed: {hidden.opaque}.")
        live = {*self._nodes, *tape.inputs}
        self._constants = {n.index: evaluate(n) for n in needed if n not in live}
        self._freed = last_uses(self._nodes, [*tape.outputs, *(set(needed) - live)])

    def start(self, inputs: list[Tensor]) -> Cursor:
        pairs = zip(self.tape.inputs, inputs, strict=True)
        return Cursor({node.index: x.detach().clone() for node, x in pairs})

    def input(self, cursor: Cursor, layer: Node) -> Tensor | None:
        """Run up to a layer, and return what it is about to get. `None` if it is not next."""
        self._advance(cursor, layer.index)
        if self._nodes[cursor.position : cursor.position + 1] != [layer]:
            return None
        return ChainMap(cursor.values, self._constants)[layer.args[0].index]

    def output(self, cursor: Cursor, layer: Node) -> Tensor | None:
        """Run a layer, and return its result before any batch norm."""
        if self.input(cursor, layer) is None:
            return None
        return self._advance(cursor, layer.index + 1)

    def finish(self, cursor: Cursor) -> list[Tensor]:
        self._advance(cursor, len(self.tape.nodes))
        outputs = [cursor.values[node.index] for node in self.tape.outputs]
        return [y for y in outputs if isinstance(y, Tensor) and y.is_floating_point()]

    def _advance(self, cursor: Cursor, stop: int) -> Any:
        values, result = ChainMap(cursor.values, self._constants), None
        while cursor.position < len(self._nodes) and self._nodes[cursor.position].index < stop:
            node = self._nodes[cursor.position]
            result = cursor.values[node.index] = self._compute(node, values)
            for index in self._freed[node.index]:
                del cursor.values[index]
            cursor.position += 1
        return result

    def _compute(self, node: Node, values: Any) -> Any:
        if node.op is None:
            return node.value.clone()
        if node in self.edited:
            op, edited = node.op, self.edited[node]
            return step(node, values, lambda *args, **kwargs: op(*args, **kwargs | edited))
        return step(node, values)
