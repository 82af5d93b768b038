"""Runs nodes: whole regions, a model a stretch at a time, and single constants."""

import bisect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import ExtractionError
from ..support.trees import map_leaves
from .node import Node, ancestors

Values = dict[int, Any]
"""By node index."""
RunNode = Callable[[Node, Values], Any]


def run_node(node: Node, values: Values, op: Any = None) -> Any:
    """Compute one node from the values of earlier ones, with its own operation or with `op`."""
    args, kwargs = map_leaves(
        (node.args, node.kwargs), lambda x: values[x.index] if isinstance(x, Node) else x
    )
    op = node.op if op is None else op
    return op(*args, **kwargs)


@dataclass
class Cursor:
    """How far one run has come, and the values that later nodes still need."""

    values: Values
    position: int = 0


class Interpreter:
    """Runs nodes in order, and frees each value after its last use unless it is `kept`."""

    def __init__(self, nodes: Sequence[Node], kept: Iterable[Node]) -> None:
        self.nodes = nodes
        self.written = {base for node in nodes for base in node.writes}
        """The bases whose memory some node overwrites."""
        last_use = {source.index: node for node in nodes for source in (node, *node.inputs)}
        for node in kept:
            last_use.pop(node.index, None)
        self._freed: dict[int, list[int]] = {node.index: [] for node in nodes}
        for index, user in last_use.items():
            self._freed[user.index].append(index)

    def run(self, cursor: Cursor, compute: RunNode = run_node, stop: int = sys.maxsize) -> Any:
        """Go on up to the node with index `stop`, and return the last value computed.

        `compute` may override any node, and pass the others to `run_node`.
        """
        values, result = cursor.values, None
        for position in range(cursor.position, len(self.nodes)):
            node = self.nodes[position]
            if node.index >= stop:
                break
            result = values[node.index] = compute(node, values)
            for index in self._freed[node.index]:
                values.pop(index, None)
            cursor.position = position + 1
        return result

    def keep_until(self, stops: Mapping[int, int]) -> None:
        """By a value's index, a `stop` at which it must still be there."""
        users = list(self._freed)
        for user, freed in self._freed.items():
            for index in [x for x in freed if stops.get(x, 0) > user]:
                freed.remove(index)
                if (later := bisect.bisect_left(users, stops[index])) < len(users):
                    self._freed[users[later]].append(index)

    def is_next(self, node: Node, cursor: Cursor) -> bool:
        return cursor.position < len(self.nodes) and self.nodes[cursor.position] is node

    def private(self, node: Node, value: Any) -> Any:
        """A given value, copied if the run would overwrite it."""
        return value.clone() if node.base in self.written else value


def evaluate(target: Any, replaced: Mapping[Node, Any] | None = None) -> Any:
    """The value of an argument that does not depend on the inputs' data.

    With `replaced`, the value that it would have if those nodes had these values.
    """
    if not isinstance(target, Node):
        return map_leaves(target, lambda x: evaluate(x, replaced) if isinstance(x, Node) else x)
    if not replaced and target.value is not None:
        return target.value
    given = replaced or {}

    def known(node: Node) -> bool:
        if node in given:
            return True
        # A value that was computed from others may be out of date, if some of those are replaced.
        return node.value is not None and (not given or node.kind in ("constant", "size"))

    def compute(node: Node, values: Values) -> Any:
        if known(node):
            return interpreter.private(node, given.get(node, node.value))
        if node.op is None:
            raise ExtractionError(
                f"{target.name!r} depends on the size or type of an input, which this graph "
                "does not hold. Pass example_inputs."
            )
        return run_node(node, values)

    interpreter = Interpreter(ancestors([target], known), kept=[target])
    with torch.no_grad():
        return interpreter.run(Cursor({}), compute)
