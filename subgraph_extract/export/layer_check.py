"""The source's side of `verify_onnx`: its outputs, and what each layer should give for an input."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..extraction import program_of, source_of
from ..frontends import observe
from ..graph import ops
from ..graph.interpreter import evaluate
from ..graph.node import Node
from ..matching import chain
from ..matching.layers import Match
from ..matching.program import Program
from ..modules.block import foldable_steps
from ..modules.build import bare_block
from ..modules.region import Region, bound_inputs
from ..modules.whole import program_of_region
from ..quantizers.grid import Grid
from ..support.data import inputs_for
from ..support.inputs import as_arguments
from ..support.tolerances import tolerance
from ..support.types import Inputs, Model

_FUSED = {"relu", "relu6", "hardtanh", "clamp"}
_LEVELS = 127
"""A layer that no quantizer follows is measured in the steps that 8 bits would have."""


class Source(NamedTuple):
    program: Program
    inputs: list[Tensor]
    outputs: list[Tensor]
    """From a run of the model itself."""

    @staticmethod
    def of(model: Model, example_inputs: Inputs) -> Source:
        module = source_of(model)
        program = program_of(module, example_inputs, audited=True)
        seen, _ = observe(module, example_inputs, {node.name for node in program.tape.outputs})
        outputs = [seen[node.name] for node in program.tape.outputs]
        outputs = [y.float() if y.dtype == torch.float64 else y for y in outputs]
        inputs = inputs_for(module, example_inputs)
        if isinstance(module, Region):  # Read as a model, it would not show its quantizers.
            inputs = list(bound_inputs(module, *as_arguments(example_inputs)))
            program, _ = program_of_region(module, len(inputs))
        return Source(program, inputs, outputs)


class Verdict(NamedTuple):
    steps: float
    """The largest error."""
    ok: bool


@dataclass
class LayerCheck:
    match: Match
    end: Node
    """What the quantizer after the layer takes, or else the layer's own output."""
    grid: Grid | None

    def judge(self, x: Tensor, actual: Tensor, is_quantized: bool) -> Verdict:
        layer = self.match.node
        x = x.to(layer.device, layer.args[0].dtype)
        if self.match.pads and x.shape == self.match.input.shape:  # The file pads in its layer.
            x = evaluate(layer.args[0], {self.match.input: x})
        if is_quantized and self.grid is not None:
            expected = self.grid.snap(self._from(x, self.end))
            steps = self._errors(actual, expected) / self.grid.broadcast(expected)[0]
            worst = float(steps.max()) if steps.numel() else 0.0
            slack = 1.01 + _LEVELS * self._tolerance() * (expected.dtype.itemsize < 4)
            return Verdict(worst, worst <= slack and not steps.mean() > slack / 2)
        # The file may have folded any part of the chain into the layer.
        results = [self._from(x, node) for node in self._foldable_stages()]
        peaks = [float(y.abs().max()) if y.numel() else 0.0 for y in results]
        errors = [float(self._errors(actual, y).max()) if y.numel() else 0.0 for y in results]
        error, peak = min(
            zip(errors, peaks, strict=True), key=lambda pair: pair[0] / (pair[1] or 1.0)
        )
        limit = self._tolerance() * peak + self._bias_step()
        return Verdict(_LEVELS * error / (peak or 1.0), error <= limit)

    def _foldable_stages(self) -> list[Node]:
        """An exporter also folds a batch norm that comes after a cast."""
        stages = [self.match.node, *self.match.chain]
        while len(readers := self.match.tape.readers(stages[-1])) == 1:
            if not (readers[0].kind in ops.CASTS or chain.is_batch_norm(readers[0])):
                break
            stages.append(readers[0])
        return stages

    def _from(self, x: Tensor, end: Node) -> Tensor:
        layer = self.match.node
        y = self.match.op(x, *evaluate([self.match.weight, self.match.bias]))
        if layer.shape and y.numel() == math.prod(layer.shape):
            y = y.reshape(layer.shape)
        return evaluate(end, {layer: y})

    def _errors(self, actual: Tensor, expected: Tensor) -> Tensor:
        if actual.numel() != expected.numel():
            return torch.full_like(expected, math.inf)
        errors = actual.to(expected.device).reshape(expected.shape).float() - expected.float()
        return errors.abs().nan_to_num(math.inf)

    def _tolerance(self) -> float:
        """A toolkit that multiplies by its scales in 16 bits rounds each weight again."""
        grid = self.match.layer.grid
        types = self.match.node.dtype or torch.float32, torch.float32
        return max(*map(tolerance, types), 2 * grid.eps if grid else 0)

    def _bias_step(self) -> float:
        """An integer kernel rounds the bias to the product of the two scales."""
        grid, inputs = self.match.layer.grid, self.match.layer.input_grid
        if grid is None or inputs is None:
            return 0.0
        gain = float(foldable_steps(bare_block(self.match, "frozen")).gain.abs().max())
        return float(grid.scale.abs().max() * inputs.scale.max()) * max(gain, 1.0)


def checks_of(program: Program) -> dict[str, LayerCheck]:
    activations = [match for match in program.quantizers.values() if match.role == "activation"]
    grids = {site.source: match.quantizer.grid for match in activations for site in match.sites}
    checks = {}
    for name, match in program.matches.items():
        end = match.output()
        while end not in grids and len(readers := program.tape.readers(end)) == 1:
            plain = readers[0].kind in _FUSED or ops.is_identity(readers[0])
            if not plain or chain.activation_of(readers[0]) is not end:
                break
            end = readers[0]
        checks[name] = LayerCheck(match, end, grids.get(end))
    return checks
