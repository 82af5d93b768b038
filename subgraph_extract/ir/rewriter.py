"""Makes a new cut or tape from an old one, node by node."""

import bisect
import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from ..support.trees import leaves, map_leaves
from . import ops
from .cut import Cut
from .node import Call, Depends, Node, Tape, ancestors

_NO_CALL: Any = {"op": None, "args": (), "kwargs": {}, "writes": ()}


class Rewriter:
    """Go through the old nodes in order, and `copy`, `replace` or `freeze` each.

    `rewriter[old]` is what stands for an old node. `cut` and `tape` leave out what is unused.
    """

    def __init__(self, inputs: Iterable[Node] = ()) -> None:
        """`inputs` are those of a cut, which does not compute them."""
        self.nodes: list[Node] = []
        self._new: dict[int, Node] = {}
        self._bases: dict[int, int] = {}
        self._origins: list[int] = []
        """For each new node, the index of the old one at which it was made."""
        self._added: set[Node] = set()
        for node in inputs:
            self.copy(node, kind="input", **_NO_CALL)

    def __getitem__(self, old: Node) -> Node:
        return self._new[old.index]

    def __setitem__(self, old: Node, new: Node) -> None:
        self._new[old.index] = new

    def mapped(self, arguments: Any, swaps: Mapping[Node, Node] = {}) -> Any:
        """With the new nodes in place of old ones, or else their `swaps`."""
        return map_leaves(arguments, lambda x: swaps.get(x) or self[x] if type(x) is Node else x)

    def copy(self, old: Node, swaps: Mapping[Node, Node] = {}, **changes: Any) -> Node:
        """`changes` are fields of the new node."""
        is_call = changes.get("op", old.op) is not None
        args, kwargs = self.mapped((old.args, old.kwargs), swaps) if is_call else ((), {})
        node = self._append(old, old, **{"args": args, "kwargs": kwargs} | changes)
        # A view or a write is in the memory of what it reads now.
        read = reversed(old.inputs) if is_call else ()
        bases = {x.base: (swaps.get(x) or self[x]).base for x in read}
        node.base = bases.get(old.base, self._bases.setdefault(old.base, node.index))
        node.writes = tuple(bases.get(x, self._bases.get(x, node.base)) for x in node.writes)
        self[old] = node
        return node

    def replace(
        self, old: Node, op: Callable[..., Any], *inputs: Node, place: str | None = None
    ) -> Node:
        """A call on new nodes stands for `old`. A module is held under the path `place`."""
        where: Any = {"kind": "call"} if place is None else {"kind": "module", "call": place}
        plain: Any = {"value": None, "names_device": False, "gradient": ""}
        self[old] = self._append(old, old, **_NO_CALL | where | plain | {"op": op, "args": inputs})
        self._bases.setdefault(old.base, self[old].base)
        return self[old]

    def freeze(self, old: Node, value: Any) -> Node:
        return self.copy(old, kind="constant", value=value, gradient="", **_NO_CALL)

    def add_call(
        self, at: Node, like: Node, name: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Node:
        """It is made in the module call of the old node `at`, and is shaped `like` another."""
        depends = max(x.depends for x in leaves((args, kwargs)) if isinstance(x, Node))
        node = Node(0, name, ops.raw_name(op), op, args, kwargs, depends=depends)
        return self._add(at, node, like)

    def add_constant(self, at: Node, name: str, value: Tensor, parameter: bool = False) -> Node:
        return self._add(at, Node(0, name, "constant", value=value, parameter=parameter), value)

    def cut(self, old: Cut) -> Cut:
        inputs, outputs = self.mapped((old.inputs, old.outputs))
        guards = [self._new[x.index] for x in old.guards if x.index in self._new]
        nodes = [x for x in ancestors([*outputs, *guards], lambda _: False) if x not in inputs]
        sizes = {self[node]: fixed for node, fixed in old.sizes.items()}
        return dataclasses.replace(old, nodes=nodes, inputs=inputs, outputs=outputs, sizes=sizes)

    def tape(self, old: Tape, keeps_layers: bool = True) -> Tape:
        """It keeps the module calls, and by default the layers that no output needs."""
        ends = self.mapped((old.inputs, old.outputs, old.guards, old.numbers))
        layers = [self[x] for x in old.nodes if x.kind in ops.LAYERS and x.depends]
        kept = ancestors([*leaves(ends), *layers * keeps_layers], lambda _: False)
        origins = [self._origins[node.index] for node in kept]
        self._renumber(kept)

        def position(index: int) -> int:
            return index if index == sys.maxsize else bisect.bisect_left(origins, index)

        tape = Tape(kept, audited=True, example=old.example, baked_from=position(old.baked_from))
        tape.inputs, tape.outputs, tape.guards, tape.numbers = ends
        tape.rank_reads, tape.free_axes = list(map(position, old.rank_reads)), old.free_axes
        tape.same_padded = {self._new[index].index for index in old.same_padded}
        alive = set(kept)
        for name, call in old.calls.items():
            twin = dataclasses.replace(call, start=position(call.start), stop=position(call.stop))
            sides = call.inputs, call.outputs, call.sized_inputs
            if not all(self[x] in alive for x in leaves(sides) if x is not None):
                sides, twin.input_names, twin.output_names = (None, None, None), None, None
            twin.inputs, twin.outputs, twin.sized_inputs = self.mapped(sides)
            tape.calls[name] = twin
        return tape

    def _renumber(self, kept: list[Node]) -> None:
        """An added node also gets a name that no other has."""
        numbers = {node.index: number for number, node in enumerate(kept)}
        names = {node.name for node in kept if node not in self._added}
        for node in kept:
            node.index, node.base = numbers[node.index], numbers.get(node.base, numbers[node.index])
            node.writes = tuple(numbers[base] for base in node.writes if base in numbers)
            while node in self._added and node.name in names:
                node.name += "_"
            names.add(node.name)

    def _add(self, at: Node, node: Node, like: Any) -> Node:
        shape = None if like.shape is None else tuple(like.shape)
        node = self._append(at, node, shape=shape, dtype=like.dtype, device=like.device)
        node.call = at.call
        self._added.add(node)
        return node

    def _append(self, at: Node, like: Node, **changes: Any) -> Node:
        node = dataclasses.replace(like, index=len(self.nodes), base=len(self.nodes), **changes)
        found = (x for x in leaves((node.args, node.kwargs)) if isinstance(x, Node))
        node.inputs = tuple(dict.fromkeys(found))
        self.nodes.append(node)
        self._origins.append(at.index)
        return node


def as_tape(cut: Cut) -> tuple[Tape, Cut]:
    """A tape that has nothing but a cut's nodes, so that they can be matched, and that cut."""
    rewriter = Rewriter(cut.inputs)
    for node in cut.nodes:
        rewriter.copy(node)
    result = rewriter.cut(cut)
    for node in result.inputs:
        node.depends = Depends.DATA
    names = {"", *(node.call for node in rewriter.nodes)}
    calls = {x: Call(x, x.partition("@")[0], "" if x else None, True, 0) for x in names}
    calls[""].output_names = cut.output_names
    return Tape(rewriter.nodes, calls, {}, result.inputs, result.outputs, audited=True), result
