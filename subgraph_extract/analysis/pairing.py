"""A float model and its quantized twin, layer beside layer."""

from __future__ import annotations

import statistics
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError, quoted
from ..extraction import program_of, source_of
from ..graph.interpreter import Cursor, evaluate
from ..graph.node import Depends, Tape
from ..matching.layers import Match
from ..matching.program import Program
from ..modules.block import Block, folded
from ..modules.build import build_block
from ..support.data import inputs_for
from ..support.inputs import form_of
from ..support.tolerances import relative_error, tolerance
from ..support.trees import map_tensors
from .replay import Replay

_MISMATCH = "The models do not correspond: {}. Pass the float model, then one quantized from it."


@dataclass
class LayerPair:
    """One layer in both models, with the batch-norm mode in which the two outputs compare."""

    reference: Match
    quantized: Match
    reference_mode: str
    quantized_mode: str

    def blocks(self) -> tuple[Block, Block]:
        """The float block and the quantized block, both where the quantized model is."""
        block = build_block(self.quantized, self.quantized_mode)
        return build_block(self.reference, self.reference_mode).to(block.weight.device), block

    def is_quantized(self) -> bool:
        """Also true of a quantizer that we do not know, if it changes the weight."""
        layer = self.quantized.layer
        if layer.grid or layer.input_grid:
            return True
        reference, weight = (folded(block).weight for block in self.blocks())
        return relative_error(weight, reference) > tolerance(weight.dtype)


class ModelPair:
    """Both models' tapes, for the batches that take one way through them."""

    def __init__(self, reference: Program, quantized: Program) -> None:
        self.models = source_of(reference), source_of(quantized)
        self.skipped = reference.skipped | quantized.skipped
        self.pairs = {b.name: _pair(a, b) for a, b in _correspond(reference, quantized)}
        self.reference = Replay(
            reference.tape, [pair.reference.node for pair in self.pairs.values()]
        )
        self.quantized = Replay(quantized.tape, [p.quantized.node for p in self.pairs.values()])

    def start(self, batch: Any) -> tuple[Cursor, Cursor]:
        reference, quantized = (inputs_for(model, batch) for model in self.models)
        return self.reference.start(reference), self.quantized.start(quantized)


class TraceCache:
    """Gives each batch its `ModelPair`. It traces again only where a batch could differ."""

    def __init__(self, reference: nn.Module, quantized: nn.Module) -> None:
        self.models = reference, quantized
        self.known: dict[Any, ModelPair] = {}
        self._by_form: dict[str, ModelPair] = {}

    def __call__(self, batch: Any) -> ModelPair:
        form = form_of(batch)
        if form in self._by_form:
            return self._by_form[form]
        graphs = [program_of(model, batch) for model in self.models]
        numbers = form_of(map_tensors(batch, lambda x: (x.dim(), x.dtype)))
        key = numbers, *(_route(program.tape, form) for program in graphs)
        if key not in self.known:
            self.known[key] = ModelPair(*graphs)
        if not any(g.depends is Depends.DATA for program in graphs for g in program.tape.guards):
            self._by_form[form] = self.known[key]
        return self.known[key]


def _route(tape: Tape, form: str) -> str:
    """What tells one way through a model from another."""
    calls = [node.name for node in tape.nodes], [guard.args[1] for guard in tape.guards]
    return repr(calls) + (form if tape.baked_from < sys.maxsize else "")


def _correspond(reference: Program, quantized: Program) -> list[tuple[Match, Match]]:
    """By name, or in order where a toolkit has renamed the layers."""
    first = {n: m for n, m in reference.matches.items() if n not in quantized.skipped}
    second = {n: m for n, m in quantized.matches.items() if n not in reference.skipped}
    if not second:
        why = next(iter(quantized.skipped.values()), "it has no convolution or linear layer")
        raise ExtractionError(f"The quantized model has no layer to work on: {why}.")
    if first.keys() == second.keys():
        pairs = [(first[name], match) for name, match in second.items()]
    elif len(first) == len(second):
        pairs = list(zip(first.values(), second.values(), strict=True))
    else:
        alone = sorted(first.keys() ^ second.keys())[:5]
        raise ExtractionError(_MISMATCH.format(f"only one of them has {quoted(alone)}"))
    for a, b in pairs:
        if (a.node.kind, a.weight.shape, a.node.shape) != (
            b.node.kind,
            b.weight.shape,
            b.node.shape,
        ):
            raise ExtractionError(_MISMATCH.format(f"{a.name!r} has another kind or shape"))
    if statistics.median(_likeness(a, b) for a, b in pairs) < 0.5:
        raise ExtractionError(_MISMATCH.format("their weights are unrelated"))
    return pairs


def _pair(reference: Match, quantized: Match) -> LayerPair:
    if reference.unfoldable or quantized.unfoldable:
        return LayerPair(reference, quantized, "omitted", "omitted")
    mode = "frozen"
    if reference.norm and not quantized.norm:  # It is folded there, or hidden behind a quantizer.
        weight = _effective_weight(quantized, "folded")
        gaps = {
            m: (_effective_weight(reference, m).to(weight) - weight).norm()
            for m in ("folded", "omitted")
        }
        mode = "omitted" if gaps["omitted"] < gaps["folded"] else mode
    return LayerPair(reference, quantized, mode, "frozen")


def _effective_weight(match: Match, mode: str) -> Tensor:
    return folded(build_block(match, mode)).weight.data


def _likeness(first: Match, second: Match) -> float:
    """The mean cosine between the weights of each channel. Folding changes only its sign."""
    axis = first.op.output_axis
    a, b = (
        evaluate(m.weight).transpose(0, axis)[:32].flatten(1).float().cpu() for m in (first, second)
    )
    cosines = torch.cosine_similarity(a, b, eps=1e-30)[a.any(1) & b.any(1)]
    return float(cosines.abs().mean()) if len(cosines) else 1.0
