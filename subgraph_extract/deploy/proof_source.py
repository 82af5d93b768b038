"""The source's side of a proof: its audited program, and what the model itself gives."""

import functools
import math

import torch
from torch import Tensor

from ..analysis.noise import gain_that_fills, noise_like, with_noise
from ..analysis.outputs import OutputMeter
from ..analysis.replay import Replay
from ..extract.extraction import program_of, source_of
from ..extract.region import Region, bound_inputs
from ..extract.whole import program_of_region
from ..frontends import call
from ..ir.node import Node
from ..ir.quantizer_call import QuantizerCall
from ..ir.quantizers import QuantizerMatch
from ..support.data import inputs_for
from ..support.inputs import Inputs, Model, as_arguments
from ..support.state import measuring

_WELL_FILLED = 8
"""The standard deviations of its input that a quantizer's range may span."""


class Source:
    @measuring
    def __init__(self, model: Model, example_inputs: Inputs) -> None:
        module, self.model, self.example = source_of(model), model, example_inputs
        if isinstance(module, Region):  # Read as a model, it would not show its quantizers.
            self.inputs = list(bound_inputs(module, *as_arguments(example_inputs)))
            self.program, _ = program_of_region(module, len(self.inputs))
        else:
            self.inputs = inputs_for(module, example_inputs)
            self.program = program_of(model, example_inputs, audited=True)
        outputs = call(module, example_inputs, self.program.tape)
        self.outputs = [y.float() if y.dtype == torch.float64 else y for y in outputs]
        self.replay = Replay(self.program)

    @functools.cached_property
    def sites(self) -> dict[Node, tuple[QuantizerMatch, QuantizerCall]]:
        """Where activations are put on a fixed grid, by the node of the result."""
        matches = (x for x in self.program.quantizers.values() if x.role == "activation")
        fixed = (match for match in matches if match.quantizer.grid is not None)
        return {site.node: (x, site) for x in fixed for site in x.sites if site.source is not None}

    def noise(self) -> list[Tensor] | None:
        """Inputs that fill the first quantizers' ranges, unless the example does."""
        if (gain_that_fills(self.replay, self.inputs) or math.inf) < _WELL_FILLED:
            return None
        gain = gain_that_fills(self.replay, noise_like(self.inputs))
        return noise_like(self.inputs, gain / 2) if gain else with_noise(self.inputs, 0.5)

    def figures(self, actual: list[Tensor], expected: list[Tensor]) -> OutputMeter:
        """Of a file's outputs, against a model's."""
        described, meter = self.replay.outputs, OutputMeter()
        found, truth = (
            [side[x.position] for x in described.values()] if len(side) == len(self.outputs) else []
            for side in (actual, expected)
        )
        if truth:
            meter.add(described, found, truth, None)
        return meter
