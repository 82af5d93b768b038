"""A float model and its quantized copy, layer beside layer."""

import functools
import statistics
from collections import defaultdict

import torch
from torch import Tensor

from ..errors import ExtractionError, quoted
from ..extract.block import foldable_steps
from ..extract.extraction import source_of
from ..extract.placement import Rescaling
from ..ir.find_quantizer import unrounded
from ..ir.interpreter import Cursor, evaluate
from ..ir.layers import Match
from ..ir.node import Depends, Node, constants_of
from ..ir.program import Program
from ..support.inputs import Inputs
from ..support.models import is_a, modules_by_path
from . import wiring
from .layer_pair import LayerPair
from .outputs import check_finite
from .replay import Replay
from .rescaling import WeightPair

_MISMATCH = "The models do not correspond: {}. Pass the float model, then one quantized from it."

OWN_TRUTH = (
    "A model that was trained with its quantizers is its own truth. Ship it alone: as the model, "
    "or on the command line as --checkpoint, with no --quantized."
)


class ModelPair:
    """Both models' tapes, for the batches that take one way through them."""

    def __init__(self, reference: Program, quantized: Program) -> None:
        self.skipped = reference.skipped | quantized.skipped
        self.pairs = {b.name: LayerPair.of(a, b) for a, b in _correspond(reference, quantized)}
        self.reference = Replay(reference, [pair.reference.node for pair in self.pairs.values()])
        self.quantized = Replay(quantized, [pair.quantized.node for pair in self.pairs.values()])
        self.routed = wiring.routed_nodes(quantized.tape)
        modules = modules_by_path(source_of(reference))
        for pair in self.pairs.values():
            pair.routed = pair.quantized.node in self.routed
            path = reference.tape.calls[pair.reference.node.call].path
            pair.time_major = is_a(modules.get(path), "MultiheadAttention")

    @functools.cached_property
    def calls(self) -> dict[str, list[LayerPair]]:
        """The layers that have one weight, as a detector's head has on each level, by the first."""
        groups: dict[Node | None, list[list[LayerPair]]] = defaultdict(list)
        found = {}
        for name, pair in self.pairs.items():
            sharing = groups[next(iter(constants_of(pair.quantized.weight)), None)]
            if group := next((x for x in sharing if _has_same_weight(x[0], pair)), None):
                group.append(pair)
            else:
                found[name] = [pair]
                sharing.append(found[name])
        return found

    def start(self, batch: Inputs) -> tuple[Cursor, Cursor]:
        first, second = (x.start(x.inputs(batch)) for x in (self.reference, self.quantized))
        return first, second

    def float_outputs(self, batch: Inputs, label: str) -> list[Tensor]:
        """From a call of the model itself. `label` names the batch, in case it overflows."""
        outputs = self.reference.call(batch, source_of(self.reference.program))
        for y in outputs:  # A model may mask with minus infinity.
            if y.dtype == torch.float16 or (y.is_floating_point() and y.isnan().all()):
                check_finite(y.clamp(min=0), label, "in the float model's output")
        return outputs

    def find_rescalings(self, batch: Inputs, known: dict[str, Rescaling]) -> None:
        """The models only run if a weight suggests one. `known` has those of earlier routes."""
        found, cursors = dict[str, Rescaling](), self.start(batch)
        for name, pair in self.pairs.items():
            if name not in known and (weights := _weight_pair(pair)).is_rescaled():
                x = self.reference.input(cursors[0], pair.reference.node)
                x_q = self.quantized.input(cursors[1], pair.quantized.node)
                if x is not None and x_q is not None and x.shape == x_q.shape:
                    found[name] = weights.best(*(pair.counted(t.to(x_q), None) for t in (x, x_q)))
        if any(rescaling.outputs is not None for rescaling in found.values()):
            # A gain on the output that no later layer takes back is an error, and has to show.
            nodes = {pair.quantized.node: name for name, pair in self.pairs.items()}
            undoing = {name for name, x in (known | found).items() if x.inputs is not None}
            for node, later in reversed(wiring.next_layers(self.quantized.tape, nodes).items()):
                name = nodes[node]
                has_gain = name in found and found[name].outputs is not None
                if has_gain and not undoing & {nodes[x] for x in later}:
                    del found[name]
                    undoing.discard(name)
        for name, pair in self.pairs.items():
            pair.rescaling = known.setdefault(name, found.get(name, Rescaling()))


def _has_same_weight(first: LayerPair, second: LayerPair) -> bool:
    """Attention's projections are different parts of one tensor."""
    a, b = first.quantized, second.quantized
    if (a.op.kind, a.op.groups) != (b.op.kind, b.op.groups):
        return False
    return torch.equal(evaluate(a.weight), evaluate(b.weight))


def _weight_pair(pair: LayerPair) -> WeightPair:
    """With the quantized layer's weight as it was before rounding, if the model keeps that."""
    blocks = pair.blocks()
    weights = [blocks[0].weight.float(), unrounded(pair.quantized.weight).float()]
    gains = (block.op.spread(foldable_steps(block).gain).float() for block in blocks)
    return WeightPair(
        pair.quantized.op, *(weight * gain for weight, gain in zip(weights, gains, strict=True))
    )


def _correspond(reference: Program, quantized: Program) -> list[tuple[Match, Match]]:
    """By name, or in order where a toolkit has renamed the layers."""
    first = {n: m for n, m in reference.matches.items() if n not in quantized.skipped}
    second = {n: m for n, m in quantized.matches.items() if n not in reference.skipped}
    if not second:
        why = next(iter(quantized.skipped.values()), "it has no convolution or linear layer")
        raise ExtractionError(f"The quantized model has no layer to work on: {why}.")
    guards = (guard for program in (reference, quantized) for guard in program.tape.guards)
    branches = bool(wiring.routed_nodes(quantized.tape)) or any(
        g.depends is Depends.DATA for g in guards
    )
    if first.keys() == second.keys() or (branches and first.keys() & second.keys()):
        pairs = [(first[name], match) for name, match in second.items() if name in first]
    elif len(first) == len(second):
        pairs = list(zip(first.values(), second.values(), strict=True))
    else:
        alone = sorted(first.keys() ^ second.keys())[:5]
        raise ExtractionError(_MISMATCH.format(f"only one of them has {quoted(alone)}"))
    shapes = [sorted(node.shape or () for node in x.tape.inputs) for x in (reference, quantized)]
    for a, b in pairs:
        alike = (a.node.kind, a.weight.shape) == (b.node.kind, b.weight.shape)
        if not alike or (a.node.shape != b.node.shape and shapes[0] == shapes[1] and not branches):
            raise ExtractionError(_MISMATCH.format(f"{a.name!r} has another kind or shape"))
    if statistics.median(_likeness(a, b) for a, b in pairs) < 0.5:
        raise ExtractionError(f"{_MISMATCH.format('their weights are unrelated')} {OWN_TRUTH}")
    return pairs


def _likeness(first: Match, second: Match) -> float:
    """How far the weights' signs agree in each channel. Folding flips all of them or none."""
    axis = first.op.output_axis
    weights = (evaluate(match.weight).transpose(0, axis)[:32] for match in (first, second))
    a, b = (weight.flatten(1).sign().float().cpu() for weight in weights)
    signs = (a * b)[(a * b).any(1)]
    return float((signs.sum(1).abs() / signs.abs().sum(1)).mean()) if len(signs) else 1.0
