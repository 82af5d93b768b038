"""Finds the layers on a tape, and says why it passes over the calls that only look like one."""

import dataclasses
import functools
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..released import Versioned
from . import chain, ops
from .find_quantizer import activation_grid, constant_grid
from .grid import Grid
from .linear_op import LinearOp
from .node import Depends, Node, Tape, ancestors, constants_of

_HIDING = ops.LAYERS | {
    "multi_head_attention_forward",
    "native_multi_head_attention",
    "bilinear",
    "cond",
}
_HIDING |= {"transformer_encoder_layer_fwd", "lstm", "gru", "rnn_tanh", "rnn_relu", "while_loop"}
_HIDING |= {"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "wrap_with_autocast"}
_PRODUCTS = ops.PRODUCTS | {"bmm", "einsum", "int_mm"}


@dataclass(frozen=True, eq=False)
class Layer(Versioned):
    """One call of a convolution, transposed convolution or linear layer, as the source has it."""

    name: str
    kind: str
    """The name of its function in `torch.nn.functional`."""
    has_batchnorm: bool
    grid: Grid | None = field(repr=False)
    """The grid of the weight, before any folding."""
    note: str
    input_shape: tuple[int, ...] | None
    output_shape: tuple[int, ...] | None
    weight_shape: tuple[int, ...]
    input_grid: Grid | None = field(repr=False)
    """The grid that an activation quantizer puts the input on."""

    @property
    def flops(self) -> int | None:
        """Multiplications and additions for the example input, counted apart."""
        shape = self.input_shape if self.kind in ops.TRANSPOSED else self.output_shape
        return (shape and 2 * math.prod(shape) * math.prod(self.weight_shape[1:])) or None


@dataclass(eq=False)
class Match:
    """A layer's nodes: the pads before `node`, and the chain after it."""

    tape: Tape
    name: str
    node: Node
    pads: list[Node]
    chain: list[Node]

    @property
    def first(self) -> Node:
        return self.pads[0] if self.pads else self.node

    @property
    def input(self) -> Node:
        return self.first.args[0]

    @property
    def weight(self) -> Node:
        return self.node.kwargs["weight"]

    @property
    def bias(self) -> Node | None:
        return self.node.kwargs["bias"]

    @functools.cached_property
    def op(self) -> LinearOp:
        return LinearOp.of(self.node)

    @functools.cached_property
    def steps(self) -> list[Node]:
        """The chain before the batch norm."""
        return self.chain[: chain.norm_start(self.chain)]

    @property
    def norm(self) -> list[Node]:
        return self.chain[len(self.steps) :]

    def output(self, batchnorm: str = "frozen") -> Node:
        return [self.node, *(self.steps if batchnorm == "omitted" else self.chain)][-1]

    @functools.cached_property
    def unfoldable(self) -> str:
        """Why the batch norm has to stay as it is, if it does."""
        if not self.norm or not chain.is_batch_norm(norm := self.norm[0]):
            return ""
        rank = self.node.shape and len(self.node.shape)
        features = norm.kwargs["running_mean"].shape[0]
        if features != self.op.channels or rank not in (None, len(self.op.weight_shape)):
            return "batch norm stays frozen: it scales another axis than the layer's channels"
        if rank is None and self.node.kind == "linear":
            return "batch norm stays frozen: its axis is unknown without example_inputs"
        return ""

    @property
    def can_fold(self) -> bool:
        """The block runs where the batch norm did, so nothing may write in between."""
        between = self.tape.nodes[self.node.index : self.output().index + 1]
        bases = {self.node.args[0].base, *(node.base for node in (self.node, *self.chain))}
        others = len(self.tape.readers(self.node)) > 1
        writes = [node for node in between if bases.intersection(node.writes)]
        return not self.unfoldable and all(node in self.chain and not others for node in writes)

    @functools.cached_property
    def layer(self) -> Layer:
        assert self.weight.shape is not None
        grid = constant_grid(self.weight)
        return Layer(
            self.name,
            self.node.kind,
            bool(self.norm),
            grid and dataclasses.replace(grid, source_inputs=self.tape.example),
            self.unfoldable or self._unmatched(),
            self.input.shape,
            self.node.shape,
            self.weight.shape,
            activation_grid(self.input),
        )

    def _unmatched(self) -> str:
        if self.norm:
            return ""
        for reader in self.tape.readers(self.output()):
            after = self.tape.readers(reader) if reader.kind in ops.QUANTIZERS else []
            if "batch_norm" in reader.kind:
                return "batch norm not matched: it has no fixed running statistics"
            if any("batch_norm" in node.kind for node in after):
                return "batch norm not matched: a quantizer comes before it"
        return ""


def find_layers(tape: Tape) -> tuple[dict[str, Match], dict[str, str]]:
    """The layers by name, and the reason for each call that was skipped."""
    matches, skipped = {}, {}
    for node, name in _named_calls(tape):
        if reason := obstacle(node):
            skipped[name] = reason
        else:
            matches[name] = Match(tape, name, node, pads_of(tape, node), chain.follow(tape, node))
    return matches, skipped


def _named_calls(tape: Tape) -> list[tuple[Node, str]]:
    """Products with a matrix that is no parameter are numbered last, and so rename nothing."""
    in_weights = _weight_ancestors(tape)
    nodes = [node for node in tape.nodes if node not in in_weights and has_weights(node)]
    counts: Counter[str] = Counter()
    names = {}
    for node in sorted(nodes, key=_applies_a_fixed_matrix):
        path = _path(tape, node)
        names[node] = f"{path}@{counts[path]}" if counts[path] else path
        counts[path] += 1
    return [(node, names[node]) for node in nodes]


def _applies_a_fixed_matrix(node: Node) -> bool:
    return ops.label_of(node) in _PRODUCTS and not any(map(_is_matrix_parameter, node.inputs))


def has_weights(node: Node) -> bool:
    """Whether a call is a layer, or would be taken for one."""
    return node.kind in ops.LAYERS or obstacle(node) is not None


def obstacle(node: Node) -> str | None:
    """Why a call that has weights is not a layer."""
    if node.kind in ops.LAYERS and ops.is_normalized(node):
        return node.opaque or _unknown_weight(node)
    if _is_int8_kernel(node):
        return "it is a real int8 kernel; extract from the fake-quantized or reference model"
    if node.kind in _HIDING:
        return f"its weights are used inside one fused call of {node.kind}"
    if node.kind == "module" and _holds_matrices(node.op):
        return f"the graph keeps this {type(node.op).__name__} whole; pass example_inputs"
    if node.kind in _PRODUCTS and node.depends and any(map(_is_matrix_parameter, node.inputs)):
        return f"its weight is applied by {node.kind}, and not as one matrix on a known input"
    return None


def _unknown_weight(layer: Node) -> str | None:
    x = layer.args[0]
    if layer.kwargs["weight"] is x:
        return _why_live(x)
    for source in layer.inputs:
        unknown = source.depends is Depends.DATA or (source.depends and layer.shape is None)
        if unknown and source is not x:
            return _why_live(source)
    return None


def pads_of(tape: Tape, layer: Node) -> list[Node]:
    pads: list[Node] = []
    source = layer.args[0]
    while source.kind == "pad" and len(tape.readers(source)) == 1 and source not in tape.outputs:
        if chain.activation_of(source) is not source.args[0] or _measures_another(source):
            break
        pads.insert(0, source)
        source = source.args[0]
    return pads


def _measures_another(pad: Node) -> bool:
    """Whether the amounts come from the size of a second tensor, as in a U-Net's skips."""
    found = ancestors(pad.inputs[1:], lambda node: node.depends is not Depends.SIZES)
    return any(node.depends is Depends.DATA and node is not pad.args[0] for node in found)


def consumers(tape: Tape, constant: Node) -> list[Node]:
    """The calls on activations that a constant's values go into."""
    seen, pending = {constant}, [constant]
    while pending:
        fresh = set(tape.users[pending.pop().index]) - seen
        seen |= fresh
        pending += [node for node in fresh if node.depends is not Depends.DATA]
    return sorted((n for n in seen if n.depends is Depends.DATA), key=lambda node: node.index)


def _path(tape: Tape, node: Node) -> str:
    """The calling module's path, or the path of the child whose weight it borrows."""
    path = tape.calls[node.call].path
    if (label := ops.label_of(node)) in _PRODUCTS:
        return path or label
    weight = node.kwargs.get("weight")
    if isinstance(weight, Node) and weight.depends is not Depends.DATA:
        for constant in constants_of(weight)[:1]:
            owner = _owner_of(constant.name)
            if owner.startswith(f"{path}." if path else "") and owner and not owner.startswith("_"):
                return path if tape.calls[node.call].builtin else owner
    return path or node.kind


def _owner_of(tensor: str) -> str:
    """A weight that was placed is held under its quantizer's name, and keeps its layer's."""
    if placed := re.fullmatch(r"_quantizers\.(.*?)(@\d+)?:weight'*\.\w+", tensor):
        return placed[1].replace(":", ".")
    owner, parametrized, _ = f".{tensor}".partition(".parametrizations.")
    return owner[1:] if parametrized else tensor.removesuffix(".qdata").rpartition(".")[0]


def _why_live(source: Node) -> str:
    found = ancestors([source], lambda node: node.kind in ops.LAYERS or bool(node.opaque))
    if hidden := next((node for node in found if node.opaque), None):
        return f"its weight or bias is not known: {hidden.opaque}"
    if any(map(ops.is_random, found)):
        return "its weight or bias is random"
    if source.depends is Depends.SIZES:
        return "its weight depends on the size or type of an input; pass example_inputs"
    return "its weight or bias depends on the model's inputs"


def _weight_ancestors(tape: Tape) -> set[Node]:
    """The nodes that compute weights. A `linear` among them, as in LoRA, is not a layer."""
    layers = [node for node in tape.nodes if node.kind in ops.LAYERS]
    if all(node.depends for node in layers):
        return set()
    given = [source for node in layers for source in node.inputs[1:] if not source.depends]
    return set(ancestors(given, lambda node: False))


def _is_int8_kernel(node: Node) -> bool:
    if node.kind == "module":
        return any(hasattr(node.op, name) for name in ("_packed_params", "_all_weight_values"))
    named = any(part in node.kind for part in ("conv", "linear", "lstm", "gru", "pack_mm"))
    return named and (
        str(node.op).startswith(("quantized.", "onednn.")) or "quantized" in node.kind
    )


def _holds_matrices(module: Any) -> bool:
    return "Embedding" not in type(module).__name__ and any(
        p.dim() > 1 for p in module.parameters()
    )


def _is_matrix_parameter(node: Node) -> bool:
    return not node.depends and any(c.parameter and c.value.dim() > 1 for c in constants_of(node))
