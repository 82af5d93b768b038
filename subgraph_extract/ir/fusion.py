"""A runtime's rules of fusion, and what they make of a tape.

Integer work starts at the layers, and spreads through the operators that the runtime can run in
integers, for as long as that leads to another layer.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import ops
from .grid import Grid, is_signed_symmetric, per_scale
from .layers import Match
from .linear_op import LinearOp
from .node import Depends, Node, Tape, aliased_storages
from .program import Program
from .quantizer_call import is_movement
from .quantizers import QuantizerMatch

ACTIVATION_PRODUCTS = frozenset({"matmul", "bmm", "scaled_dot_product_attention"})
_POOLS = {f"{kind}_pool{rank}d" for kind in ("avg", "adaptive_avg") for rank in (1, 2, 3)}
_JOINS = {"cat", "concat", "concatenate"}


@dataclass(frozen=True)
class QuantizerSpec:
    """The grids that a kernel takes for one of its operands."""

    qmin: int
    qmax: int
    symmetric: bool = False
    """Whether the zero point must be 0."""
    per_channel: bool = False

    @property
    def bits(self) -> int:
        return (self.qmax - self.qmin).bit_length()

    def admits(self, grid: Grid | None) -> bool:
        if grid is None or grid.bits > self.bits or (grid.axis is not None) > self.per_channel:
            return False
        is_positive = grid.qmax <= self.qmax and not grid.zero_point.any()
        return not self.symmetric or is_signed_symmetric(grid) or is_positive

    def blank_grid(self, device: torch.device | None, shape: tuple[int, ...] = ()) -> Grid:
        """Its range is yet to be fitted."""
        scale = torch.ones(shape, device=device)
        return Grid(scale, torch.zeros_like(scale).int(), self.qmin, self.qmax, None)

    def weight_grid(self, weight: Tensor, axis: int | None, group_size: int | None = None) -> Grid:
        """The one that just holds a weight."""
        shape = () if axis is None else (weight.shape[axis],)
        blank = self.blank_grid(weight.device, shape)
        blank = dataclasses.replace(blank, axis=axis, group_size=group_size)
        below, above = (per_scale(blank, x.float(), torch.amax).relu() for x in (-weight, weight))
        span = below.maximum(above) / self.qmax
        scale = (span if self.symmetric else (below + above) / (self.qmax - self.qmin)).clamp(1e-20)
        zero = 0 * scale if self.symmetric else self.qmin + (below / scale).round()
        return dataclasses.replace(blank, scale=scale, zero_point=zero.int())


UINT8, INT8 = QuantizerSpec(0, 255), QuantizerSpec(-128, 127, symmetric=True)
INT8_WEIGHTS = QuantizerSpec(-127, 127, symmetric=True, per_channel=True)
INT7_WEIGHTS = dataclasses.replace(INT8_WEIGHTS, qmin=-63, qmax=63)


@dataclass(frozen=True)
class Fusion:
    """Which quantizers a runtime wants, and where, in the names of torch's calls."""

    processor: str = "any"
    """That for which these hold."""
    activations: QuantizerSpec = UINT8
    depthwise_inputs: QuantizerSpec | None = None
    """Where they may be other than the `activations`."""
    weights: QuantizerSpec = INT8_WEIGHTS
    fast_weights: QuantizerSpec = INT8_WEIGHTS
    """Those that its fastest kernels take without saturating, where the file is served."""
    grouped_weights: QuantizerSpec = QuantizerSpec(0, 15)
    """Those of 4 bits, by which a linear layer's kernel multiplies a float input."""
    group_sizes: tuple[int, ...] = (64, 32)
    """The first that divides a layer's inputs into several is taken."""
    layers: frozenset[str] = frozenset(ops.LAYERS)
    """Those that run in integers, if their input is quantized."""
    gives_integers: frozenset[str] = frozenset()
    """Those whose output must be quantized too."""
    operators: frozenset[str] = frozenset()
    """Others that run in integers, if all their inputs and their output are quantized."""
    keeps: frozenset[str] = frozenset()
    """Others before which a quantizer that is there already may stay."""
    shortcuts: bool = False
    """Whether what is added to a layer's output should be quantized."""

    def kernel_for(self, op: LinearOp) -> str:
        """The kind of integer kernel that runs a layer, if there is one."""
        if op.kind in self.layers:
            return op.kind
        return "conv2d" if op.tiles and "conv2d" in self.layers else ""

    def fastest_weights(self, op: LinearOp) -> QuantizerSpec:
        """A depthwise kernel adds no pairs of products, so it never saturates."""
        return self.weights if op.is_depthwise else self.fast_weights

    def takes(self, layer: Match) -> bool:
        """Whether a kernel can multiply by its weight's integers."""
        grid = layer.layer.grid
        fits = grid is not None and grid.bits <= self.weights.bits and grid.group_size is None
        return fits and bool(self.kernel_for(layer.op))

    def is_fed_integers(self, tape: Tape, node: Node) -> bool:
        """Whether a quantizer before a call serves integer work."""
        if role_of(node) == "move" or ops.clip_bounds(node):
            return any(self.is_fed_integers(tape, reader) for reader in tape.readers(node))
        return role_of(node) in self.layers | self.keeps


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
    axes, rank = mean.kwargs.get("dim", [*mean.args, None][1]), len(mean.args[0].shape or ())
    return isinstance(axes, list | tuple) and rank == 4 and {axis % 4 for axis in axes} == {2, 3}


def wanted_groups(program: Program, fusion: Fusion) -> list[Group]:
    """Where the runtime wants activations quantized, on a tape that has no such quantizer."""
    return _Planner(program, fusion).run()


def dependent_layers(program: Program, fusion: Fusion) -> dict[str, set[str]]:
    """For each quantizer, the layers that need it to run in integers."""
    found = defaultdict[str, set[str]](set)
    usable = {
        site.node: name
        for name, match in program.quantizers.items()
        if match.role == "activation" and _fits_a_kernel(match, fusion)
        for site in match.sites
    }
    for layer in filter(fusion.takes, program.matches.values()):
        entering = layer.node.args[0]
        while entering not in usable and role_of(entering) == "move":
            entering = data_inputs(entering)[0]
        needed = [program.weight_quantizer(layer).name, usable.get(entering)]
        if fusion.kernel_for(layer.op) in fusion.gives_integers:
            leaving = _fused_readers(program.tape, layer.output(), ops.QUANTIZERS)
            needed.append(next((usable[x] for x in leaving if x in usable), None))
        for name in filter(None, needed if all(needed) else ()):
            found[name].add(layer.name)
    return found


def _fits_a_kernel(match: QuantizerMatch, fusion: Fusion) -> bool:
    grid = match.quantizer.grid
    return match.is_per_token or (grid is not None and grid.bits <= fusion.activations.bits)


def _fused_readers(tape: Tape, node: Node, kinds: Collection[str] = ()) -> Iterator[Node]:
    """A kernel's result, and the copies and ReLUs after it, which its range then implies."""
    yield node
    while len(readers := tape.readers(node)) == 1 and node not in tape.outputs:
        low, high = ops.clip_bounds(node := readers[0]) or (1, -1)
        if not (ops.is_identity(node) or low <= 0 <= high or node.kind in kinds):
            return
        yield node


class _Planner:
    def __init__(self, program: Program, fusion: Fusion) -> None:
        self.tape, self.fusion = program.tape, fusion
        self.layers = {x.node: x for x in program.matches.values() if fusion.takes(x)}
        self.layer_outputs = {layer.output() for layer in self.layers.values()}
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
        gives_integers = self.fusion.kernel_for(layer.op) in self.fusion.gives_integers
        if gives_integers and (not layer.norm or layer.can_fold):
            self._give(layer.output(), "an integer convolution must give integers")

    def _operator(self, node: Node, role: str) -> None:
        sources = data_inputs(node)
        is_residual = role == "add" and not self.layer_outputs.isdisjoint(sources)
        if is_residual and self.fusion.shortcuts and node in self.feeding:
            shortcut = min(sources, key=lambda x: (x in self.layer_outputs, x.index))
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
        *_, node = _fused_readers(self.tape, node)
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
