"""Makes a new tape from an old one, node by node, and keeps its module calls and its names."""

from __future__ import annotations

import bisect
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..ir import ops
from ..ir.interpreter import evaluate
from ..ir.node import Call, Depends, Node, Tape, ancestors
from ..support.trees import leaves, map_leaves


class TapeEditor:
    """Go through the old nodes in order. Set `new[old]` to what stands for each."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.nodes = tape, list[Node]()
        self.new: dict[Node, Node] = {}
        self._origins: list[int] = []
        """For each new node, the index of the old one at which it was made."""
        self._names = {node.name for node in tape.nodes}

    def copy(self, old: Node, swaps: dict[Node, Node] | None = None, **kwargs: Any) -> Node:
        """It reads `swaps` in place of some old nodes, and has other `kwargs`."""

        def mapped(x: Any) -> Any:
            return (swaps or {}).get(x) or self.new[x] if isinstance(x, Node) else x

        if old.kind == "constant" or not _is_portable(old):
            fields: Any = {"op": None, "kind": "constant", "value": evaluate(old), "writes": ()}
            return self._append(old, dataclasses.replace(old, args=(), kwargs={}, **fields))
        args, given = map_leaves((old.args, old.kwargs), mapped)
        node = dataclasses.replace(old, args=args, kwargs=given | kwargs, value=None)
        node.value = old.value if old.depends is Depends.SIZES else None
        self._append(old, node)
        # A view or a write is in the memory of what it reads now.
        bases = {source.base: mapped(source).base for source in reversed(old.inputs)}
        node.base = bases.get(old.base, node.index)
        node.writes = tuple(bases[base] for base in old.writes if base in bases)
        self.new[old] = node
        return node

    def call(
        self, at: Node, like: Node, name: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Node:
        """A new call, in the module call of `at`, whose result is shaped `like` another."""
        depends = max(x.depends for x in leaves((args, kwargs)) if isinstance(x, Node))
        node = Node(0, name, ops.raw_name(op), op, args, kwargs, depends=depends, call=at.call)
        node.shape, node.dtype, node.device = like.shape, like.dtype, like.device
        return self._append(at, node, replaces=False)

    def constant(self, at: Node, name: str, value: Tensor, parameter: bool = False) -> Node:
        node = Node(0, self.free(name), "constant", value=value, parameter=parameter, call=at.call)
        node.shape, node.dtype, node.device = tuple(value.shape), value.dtype, value.device
        return self._append(at, node, replaces=False)

    def free(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def finish(self) -> Tape:
        """Without what no output, guard or layer needs."""
        old = self.tape
        layers = (x for x in old.nodes if x.kind in ops.LAYERS and x.depends)
        roots = [self.new[x] for x in (*old.inputs, *old.outputs, *old.guards, *layers)]
        kept = ancestors(roots, lambda _: False)
        origins = [self._origins[node.index] for node in kept]
        numbers = {node.index: number for number, node in enumerate(kept)}
        for node in kept:
            node.index, node.base = numbers[node.index], numbers.get(node.base, numbers[node.index])
            node.writes = tuple(numbers[base] for base in node.writes if base in numbers)

        def position(index: int) -> int:
            return index if index == sys.maxsize else bisect.bisect_left(origins, index)

        alive = set(kept)
        tape = Tape(kept, audited=True, example=old.example, baked_from=position(old.baked_from))
        tape.calls = {name: self._call(x, position, alive) for name, x in old.calls.items()}
        tape.inputs, tape.outputs, tape.guards = (
            [self.new[x] for x in nodes] for nodes in (old.inputs, old.outputs, old.guards)
        )
        tape.rank_reads = list(map(position, old.rank_reads))
        tape.same_padded = {self.new[old.nodes[index]].index for index in old.same_padded}
        return tape

    def _call(self, call: Call, position: Callable[[int], int], alive: set[Node]) -> Call:
        twin = dataclasses.replace(call, start=position(call.start), stop=position(call.stop))
        ends = call.inputs, call.outputs, call.sized_inputs
        if all(self.new.get(x) in alive for x in leaves(ends) if x is not None):
            ends = map_leaves(ends, lambda x: x and self.new[x])
        else:  # They are found again from its nodes.
            ends, twin.input_names, twin.output_names = (None, None, None), None, None
        twin.inputs, twin.outputs, twin.sized_inputs = ends
        return twin

    def _append(self, old: Node, node: Node, replaces: bool = True) -> Node:
        node.index = node.base = len(self.nodes)
        found = (x for x in leaves((node.args, node.kwargs)) if isinstance(x, Node))
        node.inputs = tuple(dict.fromkeys(found))
        self.nodes.append(node)
        self._origins.append(old.index)
        if replaces:
            self.new[old] = node
        return node


def _is_portable(node: Node) -> bool:
    """A toolkit's own call on constants is kept as its value."""
    return node.op is None or bool(node.depends) or not ops.is_foreign(node)
