"""Where a runtime wants activations quantized, on a tape that has no such quantizer.

Integer work starts at the layers, and spreads through the operators that the runtime can run in
integers, for as long as that leads to another layer. It reads the runtime's rules, and no others.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ..deploy.runtime import Fusion
from ..extract.build import can_fold
from ..extract.placement import aliased_storages
from . import ops
from .layers import Match
from .node import Depends, Node
from .program import Program
from .quantizer_call import is_movement

_POOLS = {f"{kind}_pool{rank}d" for kind in ("avg", "adaptive_avg") for rank in (1, 2, 3)}
_JOINS = {"cat", "concat", "concatenate"}


@dataclass(eq=False)
class Group:
    """Edges that share one grid."""

    reason: str
    edges: list[tuple[Node, Node | None]] = field(default_factory=list)
    """Each a tensor, and its one reader that gets it quantized, or `None` for all."""
    is_last: bool = False
    """Whether no layer comes after it."""

    @property
    def sources(self) -> list[Node]:
        return list(dict.fromkeys(source for source, _ in self.edges))


def data_inputs(node: Node) -> list[Node]:
    return [source for source in node.inputs if source.depends is Depends.DATA]


def role_of(node: Node) -> str:
    """Of an operator, in the words of a runtime's rules. "move" keeps its input's grid."""
    kind, given = node.kind, node.kwargs
    if not (node.dtype is None or node.dtype.is_floating_point) or not data_inputs(node):
        return ""
    if kind in ("add", "mul"):
        is_plain = (
            len(node.args) == 2 and not given and all(x in data_inputs(node) for x in node.args)
        )
        return kind if is_plain else ""
    if kind in _POOLS or (kind == "mean" and _is_over_positions(node)):
        return "pool"
    if kind in _JOINS:
        return "move" if len(data_inputs(node)) == len(node.inputs) else ""
    is_nearest = "nearest" in kind or (
        kind == "interpolate" and given.get("mode", "nearest") == "nearest"
    )
    is_padding = kind == "pad" and not given["value"]
    moves = is_nearest or is_padding or kind.startswith("max_pool") or is_movement(node)
    return "move" if (moves or ops.is_identity(node)) and len(data_inputs(node)) == 1 else kind


def _is_over_positions(mean: Node) -> bool:
    axes, rank = (
        mean.kwargs.get("dim", mean.args[1:2] and mean.args[1]),
        len(mean.args[0].shape or ()),
    )
    return isinstance(axes, list | tuple) and rank == 4 and {axis % 4 for axis in axes} == {2, 3}


def wanted_groups(program: Program, fusion: Fusion, layers: list[Match]) -> list[Group]:
    """`layers` are those that can run in integers."""
    return _Planner(program, fusion, layers).run()


class _Planner:
    def __init__(self, program: Program, fusion: Fusion, layers: list[Match]) -> None:
        self.tape, self.fusion = program.tape, fusion
        self.layers = {match.node: match for match in layers}
        self.aliased = aliased_storages(self.tape)
        self.groups: list[Group] = []
        self.on_grid: dict[Node, Group] = {}
        self.entries: dict[Node, Group] = {}
        """Float tensors that some readers get quantized."""
        self.needed: set[Node] = set()
        """The tensors that integer work can take to a layer."""
        self.feeding: set[Node] = set()
        for node in reversed(self.tape.nodes):
            readers = self.tape.readers(node)
            if any(x in self.layers or (x in self.needed and self._passes(x)) for x in readers):
                self.needed.add(node)
            if any(x.kind in ops.LAYERS or x in self.feeding for x in readers):
                self.feeding.add(node)

    def run(self) -> list[Group]:
        for node in self.tape.nodes:
            if node in self.layers:
                self._layer(self.layers[node])
            elif node.depends is Depends.DATA and node not in self.on_grid:
                self._operator(node, role_of(node))
        return [group for group in self.groups if group.edges]

    def _passes(self, node: Node) -> bool:
        return role_of(node) in {"move", *self.fusion.operators} or bool(ops.clip_bounds(node))

    def _layer(self, layer: Match) -> None:
        self._take(layer.node.args[0], layer.node, "a layer takes it as integers")
        if layer.node.kind in self.fusion.gives_integers and (not layer.norm or can_fold(layer)):
            self._give(layer.output(), "an integer convolution must give integers")

    def _operator(self, node: Node, role: str) -> None:
        sources = data_inputs(node)
        if role == "add" and self.fusion.shortcuts and node in self.feeding:
            outputs = {layer.output() for layer in self.layers.values()}
            if not outputs.isdisjoint(sources):
                shortcut = min(sources, key=lambda x: (x in outputs, x.index))
                self._take(shortcut, node, "a layer adds it as integers")
        if node not in self.needed or not any(x in self.on_grid for x in sources):
            return
        if node.base in self.aliased:
            return
        if role == "move":
            group = self._shared([self._take(x, node, "it is joined to integers") for x in sources])
            self.on_grid[node] = group
            if node.shape is not None and not ops.is_identity(node):
                group.edges.append((node, None))
        elif role in self.fusion.operators:
            for source in sources:
                self._take(source, node, f"an integer {role} takes it")
            self._give(node, f"an integer {role} must give integers")

    def _take(self, source: Node, reader: Node, reason: str) -> Group:
        if source in self.on_grid:
            return self.on_grid[source]
        if source not in self.entries:
            self.entries[source] = self._new(reason)
        self.entries[source].edges.append((source, reader))
        return self.entries[source]

    def _give(self, node: Node, reason: str) -> None:
        """After any ReLU, which the quantizer's range then implies."""
        while len(readers := self.tape.readers(node)) == 1 and node not in self.tape.outputs:
            bounds = ops.clip_bounds(readers[0])
            if not (ops.is_identity(readers[0]) or (bounds and bounds[0] <= 0 <= bounds[1])):
                break
            node = readers[0]
        if node.base not in self.aliased:
            self.on_grid[node] = group = self._new(reason)
            group.edges.append((node, None))
            group.is_last = node not in self.feeding

    def _new(self, reason: str) -> Group:
        self.groups.append(Group(reason))
        return self.groups[-1]

    def _shared(self, groups: list[Group]) -> Group:
        first, *others = dict.fromkeys(groups)
        for other in others:
            first.edges, other.edges = first.edges + other.edges, []
            for table in (self.on_grid, self.entries):
                table |= {node: first for node, group in table.items() if group is other}
        return first
