"""Makes a new cut from an old one, node by node."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ..support.trees import map_leaves
from .cut import Cut
from .node import Call, Depends, Node, Tape, ancestors


class Rewriter:
    """Go through the old nodes in order, and `copy` or `replace` each. What is unused then goes."""

    def __init__(self, cut: Cut) -> None:
        self.cut, self.nodes = cut, list[Node]()
        self.new: dict[Node, Node] = {}
        self._bases: dict[int, int] = {}
        self._listed = {node.index: node for node in (*cut.inputs, *cut.nodes)}
        for node in cut.inputs:
            self._append(node, op=None, args=(), kwargs={}, inputs=(), writes=(), kind="input")

    def __getitem__(self, old: Node) -> Node:
        return self.new[self._listed[old.index]]

    def copy(self, old: Node, **changes: Any) -> Node:
        parts = (old.args, old.kwargs, old.inputs) if old.op else ((), {}, ())
        args, kwargs, inputs = map_leaves(parts, lambda x: self[x] if isinstance(x, Node) else x)
        writes = tuple(self._bases[base] for base in old.writes if base in self._bases)
        return self._append(
            old, **{"args": args, "kwargs": kwargs, "inputs": inputs, "writes": writes} | changes
        )

    def replace(
        self, old: Node, op: Callable[..., Any], *inputs: Node, place: str | None = None
    ) -> Node:
        """A call on new nodes stands for `old`. A module is held under the path `place`."""
        kind, call = ("module", place) if place is not None else ("call", old.call)
        fields: Any = {"args": inputs, "kwargs": {}, "inputs": inputs, "writes": (), "value": None}
        return self._append(
            old, kind=kind, op=op, call=call, names_device=False, gradient="", **fields
        )

    def freeze(self, old: Node, value: Any) -> Node:
        fields: Any = {"args": (), "kwargs": {}, "inputs": (), "writes": (), "gradient": ""}
        return self._append(old, kind="constant", op=None, value=value, **fields)

    def add(self, like: Node, **changes: Any) -> Node:
        """A node that stands for no old one."""
        index = len(self.nodes)
        self.nodes.append(dataclasses.replace(like, index=index, base=index, **changes))
        return self.nodes[-1]

    def add_constant(self, value: Any, name: str) -> Node:
        facts = {"shape": tuple(value.shape), "dtype": value.dtype, "device": value.device}
        return self.add(Node(0, name, "constant", value=value), **facts)

    def finish(self) -> Cut:
        inputs, outputs = self.nodes[: len(self.cut.inputs)], [self[x] for x in self.cut.outputs]
        guards = [node for node in self.nodes if node.kind == "guard"]
        needed = [
            n for n in ancestors([*outputs, *guards], lambda _: False) if n.index >= len(inputs)
        ]
        sizes = {inputs[self.cut.inputs.index(node)]: x for node, x in self.cut.sizes.items()}
        return dataclasses.replace(
            self.cut, nodes=needed, inputs=inputs, outputs=outputs, sizes=sizes
        )

    def _append(self, old: Node, **changes: Any) -> Node:
        index = len(self.nodes)
        base = self._bases.setdefault(old.base, index)
        self.nodes.append(dataclasses.replace(old, index=index, base=base, **changes))
        self.new[old] = self.nodes[-1]
        return self.nodes[-1]


def as_tape(cut: Cut) -> tuple[Tape, Cut]:
    """A tape that has nothing but a cut's nodes, so that they can be matched, and that cut."""
    rewriter = Rewriter(cut)
    for node in cut.nodes:
        rewriter.copy(node)
    result = rewriter.finish()
    for node in result.inputs:
        node.depends = Depends.DATA
    names = {"", *(node.call for node in rewriter.nodes)}
    calls = {
        x: Call(x, x.partition("@")[0], "" if x else None, builtin=True, start=0) for x in names
    }
    calls[""].output_names = cut.output_names
    ends: Any = {"inputs": result.inputs, "outputs": result.outputs}
    return Tape(rewriter.nodes, calls, audited=True, **ends), result
