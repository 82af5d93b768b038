"""How far two right implementations of a quantized model can be apart.

A value that lies near a rounding tie moves by a whole step if it is computed a little differently,
and later quantizers spread that. How far depends on the model, so it is measured.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..matching.program import Program
from ..support.tolerances import TIES_TOLERANCE, relative_error, rms_error, tolerance
from .replay import Replay

_DITHER = 0.02
"""In steps. An integer kernel's rounding of the bias moves values about this far."""
_FLOAT_DEPTH = 10
"""Rounding errors add up along a model, so it is allowed this many times a block's."""


class Allowance:
    """What a model's outputs may differ by, on given inputs."""

    def __init__(self, program: Program, inputs: list[Tensor]) -> None:
        quantizers = [match.quantizer for match in program.quantizers.values()]
        self.rounds = any(quantizer.role == "activation" for quantizer in quantizers)
        self.limit = TIES_TOLERANCE if self.rounds else 0.0
        """On the root mean square of the difference, over that of the output."""
        if any(q.grid and q.grid.eps > 1e-4 for q in quantizers):  # It rounds weights to 16 bits.
            self.limit = max(self.limit, 5e-3)
        if self.rounds:
            self.limit = max(self.limit, 2 * _spread(program, inputs))

    def excess(self, actual: list[Tensor], expected: list[Tensor]) -> float | None:
        """The error of the worst output that is beyond the allowance, if there is one."""
        if len(actual) != len(expected):
            return math.inf
        errors = []
        for y, truth in zip(actual, expected, strict=True):
            y = y.to(truth.device)
            exact = min(_FLOAT_DEPTH * tolerance(truth.dtype), max(tolerance(truth.dtype), 1e-3))
            if relative_error(y, truth) > exact and (error := rms_error(y, truth)) > self.limit:
                errors.append(error)
        return max(errors, default=None)


def _spread(program: Program, inputs: list[Tensor]) -> float:
    generator = torch.Generator().manual_seed(0)

    def dithered(name: str, x: Tensor, quantize: Callable[[], Tensor]) -> Tensor:
        if (grid := program.quantizers[name].quantizer.grid) is None:
            return quantize()
        noise = (2 * torch.rand(x.shape, generator=generator) - 1).to(x.device)
        return grid.snap(x + (_DITHER * noise * grid.broadcast(x)[0]).to(x.dtype))

    replay = Replay(program)
    plain, shaken = replay(inputs), replay.overridden(on_activation=dithered)(inputs)
    errors = (rms_error(*pair) for pair in zip(shaken, plain, strict=True))
    return max(filter(math.isfinite, errors), default=0.0)
