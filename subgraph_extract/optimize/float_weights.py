"""Folds a float model's batch norms, and rounds its weights as a runtime's kernels take them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..analysis.model_pair import ModelPair
from ..errors import ExtractionError
from ..extract.build import bare_block
from ..extract.placement import Edge, Edit, Entry
from ..ir import chain
from ..ir.fusion import Fusion
from ..ir.grid import Grid
from ..ir.interpreter import evaluate
from ..ir.layers import Match
from ..ir.node import Depends, Node, Tape


class FloatWeights:
    """`layers` has the calls of each weight that a kernel takes. `reasons` is for the others."""

    def __init__(self, models: ModelPair, runtime: str, fusion: Fusion, bits: int) -> None:
        self.fusion, self.bits, self.tape = fusion, bits, models.quantized.tape
        self.layers, self.reasons = dict[str, list[Match]](), dict[str, str]()
        for name, pairs in models.calls.items():
            for call in (pair.quantized for pair in pairs):
                if call.node.depends is not Depends.DATA:
                    self.reasons[call.name] = "its input is the same for all data"
                elif not fusion.kernel_for(call.op):
                    self.reasons[call.name] = f"{runtime} has no integer kernel for {_kind(call)}"
                else:
                    self.layers.setdefault(name, []).append(call)

    def edit(self, gains: Mapping[str, Tensor]) -> Edit:
        """`gains` multiply some layers' inputs, so their weights are divided by them."""
        entries, folded = list(self._tables()), set[str]()
        biases: dict[tuple[str, str], Tensor] = {}
        for first, *others in self.layers.values():
            weight = evaluate(first.weight)
            if not others and _can_fold(first):
                block = bare_block(first, "folded")
                weight, folded = block.weight.data, folded | {x.name for x in first.chain}
                biases |= {} if block.bias is None else {(first.node.name, "bias"): block.bias.data}
            if not weight.isfinite().all():
                raise ExtractionError(f"The weight of {first.name!r} holds NaN or infinity.")
            weight = (weight / gains[first.name]).to(weight) if first.name in gains else weight
            edges = tuple(Edge(x.weight.name, x.node.name) for x in (first, *others))
            entries.append(Entry(f"{first.name}.weight", self._grid(first, weight), edges, weight))
        calls = (call for calls in self.layers.values() for call in calls if call.name in gains)
        inputs = {call.node.name: gains[call.name] for call in calls}
        return Edit(entries, constants=biases, folded=folded, gains=inputs)

    def group_size(self, layer: Match) -> int | None:
        """If its weight gets 4 bits."""
        sizes = self.fusion.group_sizes if self.bits == 4 and layer.node.kind == "linear" else ()
        inputs = layer.op.input_channels
        return next((size for size in sizes if inputs > size and inputs % size == 0), None)

    def _grid(self, layer: Match, weight: Tensor) -> Grid:
        if size := self.group_size(layer):
            return self.fusion.grouped_weights.weight_grid(weight, 1, size)
        return self.fusion.fastest_weights(layer.op).weight_grid(weight, layer.op.output_axis)

    def _tables(self) -> Iterator[Entry]:
        """Embeddings get a scale for each row. That makes the file smaller, and no slower."""
        for table, readers in _embeddings(self.tape).items():
            name = f"{self.tape.calls[readers[0].call].path or 'embedding'}.weight"
            grid = self.fusion.weights.weight_grid(value := evaluate(table), 0)
            yield Entry(name, grid, tuple(Edge(table.name, x.name) for x in readers), value)


def _can_fold(layer: Match) -> bool:
    """Nothing else may read what goes, and no further step may then pass for its batch norm."""
    tape, inner = layer.tape, [layer.node, *layer.chain][:-1]
    is_private = all(len(tape.readers(x)) == 1 and x not in tape.outputs for x in inner)
    is_last = not chain.follow(tape, layer.node, after=layer.output())
    return bool(layer.chain) and layer.can_fold and is_private and is_last


def _embeddings(tape: Tape) -> dict[Node, list[Node]]:
    """The tables that are a tenth of the model or more. Smaller ones would only cost accuracy."""
    found: dict[Node, list[Node]] = {}
    size = sum(x.value.numel() for x in tape.nodes if x.parameter)
    for node in (x for x in tape.nodes if x.kind == "embedding" and x.depends is Depends.DATA):
        for table in (x for x in node.inputs if x.parameter and x.base not in tape.overwritten):
            if 10 * table.value.numel() >= size and torch.isfinite(table.value).all():
                found.setdefault(table, []).append(node)
    return found


def _kind(layer: Match) -> str:
    return "such a transposed convolution" if layer.op.transposed else layer.node.kind
