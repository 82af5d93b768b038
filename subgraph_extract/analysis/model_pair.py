"""A float model and its quantized copy, layer beside layer."""

from __future__ import annotations

import functools
import statistics
import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError, quoted
from ..extract.block import foldable_steps
from ..extract.extraction import program_of, source_of
from ..frontends import call
from ..ir.find_quantizer import unrounded
from ..ir.interpreter import Cursor, evaluate
from ..ir.layers import Match
from ..ir.node import Depends, Node, Tape, constants_of
from ..ir.program import Program
from ..support.data import inputs_for
from ..support.inputs import Inputs, form_of
from ..support.models import device_of, is_a, modules_by_path
from ..support.trees import map_tensors
from . import wiring
from .layer_pair import LayerPair
from .outputs import OutputMeter, check_finite
from .replay import Replay
from .rescaling import Rescaling, WeightPair

_MISMATCH = "The models do not correspond: {}. Pass the float model, then one quantized from it."


class ModelPair:
    """Both models' tapes, for the batches that take one way through them."""

    def __init__(self, reference: Program, quantized: Program) -> None:
        self.programs = reference, quantized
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

    def inputs(self, batch: Inputs) -> tuple[list[Tensor], list[Tensor]]:
        first, second = (inputs_for(source_of(program), batch) for program in self.programs)
        return first, second

    def start(self, batch: Inputs) -> tuple[Cursor, Cursor]:
        reference, quantized = self.inputs(batch)
        return self.reference.start(reference), self.quantized.start(quantized)

    def float_outputs(self, batch: Inputs, label: str) -> list[Tensor]:
        """From a call of the model itself. `label` names the batch, in case it overflows."""
        outputs = self._called(0, batch)
        for y in outputs:  # A model may mask with minus infinity.
            if y.dtype == torch.float16 or (y.is_floating_point() and y.isnan().all()):
                check_finite(y.clamp(min=0), label, "in the float model's output")
        return outputs

    def quantized_outputs(self, batch: Inputs, edited: nn.Module | None = None) -> list[Tensor]:
        """From a call of the model itself, or of a copy of it that was `edited`."""
        return self._called(1, batch, edited)

    def measure(self, batch: Inputs, label: str, meter: OutputMeter, mask: Tensor | None) -> None:
        """Call both models, and add their outputs to `meter`."""
        expected = self.float_outputs(batch, label)
        meter.add(self.reference.outputs, self.quantized_outputs(batch), expected, mask)

    def _called(self, side: int, batch: Inputs, model: nn.Module | None = None) -> list[Tensor]:
        """The outputs that depend on the data. On another branch, there may be others."""
        program, replay = self.programs[side], (self.reference, self.quantized)[side]
        tensors = call(source_of(program if model is None else model), batch, program.tape)
        if len(tensors) != len(program.tape.outputs):
            return tensors
        return [tensors[output.position] for output in replay.outputs.values()]

    def takes(self, batch: Inputs) -> bool:
        reference, quantized = self.inputs(batch)
        return self.reference.takes(reference) and self.quantized.takes(quantized)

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


class TraceCache:
    """Gives each batch its `ModelPair`. It traces again only where a batch could differ."""

    def __init__(self, reference: nn.Module, quantized: nn.Module) -> None:
        self.models = reference, quantized
        self.rescalings: dict[str, Rescaling] = {}
        self._by_route: dict[Any, ModelPair] = {}
        self._by_form: dict[str, list[ModelPair]] = defaultdict(list)
        self._only_route: dict[str, ModelPair] = {}
        """For models that never test a size or a value, by the batch's ranks, types and flags."""

    def rescalings_on_cpu(self) -> dict[str, Rescaling]:
        return map_tensors(self.rescalings, Tensor.cpu)

    def adopt(self, rescalings: dict[str, Rescaling]) -> None:
        """Use those that another process found."""
        self.rescalings |= map_tensors(rescalings, lambda x: x.to(device_of(self.models[1])))
        for models in self._by_route.values():
            for name, pair in models.pairs.items():
                pair.rescaling = self.rescalings[name]

    def __call__(self, batch: Inputs) -> ModelPair:
        form = form_of(batch)
        if known := next((pair for pair in self._by_form[form] if pair.takes(batch)), None):
            return known
        numbers = form_of(map_tensors(batch, lambda x: (x.dim(), x.dtype)))
        if only := self._only_route.get(numbers):
            call(self.models[0], batch, only.reference.tape)  # It may refuse these sizes.
            self._by_form[form].append(only)
            return only
        # Most new shapes go a known way, and then their tapes need no audit.
        programs = [program_of(model, batch, audited=not self._by_route) for model in self.models]
        key = numbers, *(_route(program.tape, form) for program in programs)
        if key not in self._by_route:
            programs = [
                x if x.tape.audited else program_of(x.source, batch, audited=True) for x in programs
            ]
            self._by_route[key] = ModelPair(*programs)
            self._by_route[key].find_rescalings(batch, self.rescalings)
        pair = self._by_route[key]
        if not any(x.tape.guards or x.tape.baked_from < sys.maxsize for x in pair.programs):
            self._only_route[numbers] = pair
        has_guards = any(g.depends is Depends.DATA for x in programs for g in x.tape.guards)
        # A pair that was recorded at other sizes holds those in its guards on values.
        if pair not in self._by_form[form] and (not has_guards or pair.programs[0] is programs[0]):
            self._by_form[form].append(pair)
        return pair


def _has_same_weight(first: LayerPair, second: LayerPair) -> bool:
    """Attention's projections are different parts of one tensor."""
    a, b = first.quantized, second.quantized
    if (a.op.kind, a.op.groups) != (b.op.kind, b.op.groups):
        return False
    return torch.equal(evaluate(a.weight), evaluate(b.weight))


def _route(tape: Tape, form: str) -> str:
    """What tells one way through a model from another."""
    calls = [node.name for node in tape.nodes], [guard.args[1] for guard in tape.guards]
    return repr(calls) + (form if tape.baked_from < sys.maxsize else "")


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
    for a, b in pairs:
        alike = (a.node.kind, a.weight.shape) == (b.node.kind, b.weight.shape)
        if not alike or (a.node.shape != b.node.shape and not branches):
            raise ExtractionError(_MISMATCH.format(f"{a.name!r} has another kind or shape"))
    if statistics.median(_likeness(a, b) for a, b in pairs) < 0.5:
        raise ExtractionError(_MISMATCH.format("their weights are unrelated"))
    return pairs


def _likeness(first: Match, second: Match) -> float:
    """How far the weights' signs agree in each channel. Folding flips all of them or none."""
    axis = first.op.output_axis
    a, b = (
        evaluate(m.weight).transpose(0, axis)[:32].flatten(1).sign().float().cpu()
        for m in (first, second)
    )
    signs = (a * b)[(a * b).any(1)]
    return float((signs.sum(1).abs() / signs.abs().sum(1)).mean()) if len(signs) else 1.0
