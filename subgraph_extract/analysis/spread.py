"""How far two right implementations of a quantized model can be apart.

A value that lies near a rounding tie moves by a whole step if it is computed a little differently,
and later quantizers spread that. How far depends on the model, so it is measured.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ir.fake_quant import token_quantize
from ..ir.interpreter import Values
from ..ir.node import Node
from ..ir.program import Program
from ..ir.quantizer_call import QuantizerCall
from ..support.tolerances import TIES_TOLERANCE, relative_error, rms_error, tolerance
from .parts import split_parts
from .replay import Replay

_DITHER = 0.02
"""In steps. An integer kernel's rounding of the bias moves values about this far."""
_FLOAT_DEPTH = 10
"""Rounding errors add up along a model, so it is allowed this many times a block's."""


class Allowance:
    """What a model's outputs may differ by, on given inputs. Each part of one counts alone."""

    def __init__(self, program: Program, inputs: list[Tensor]) -> None:
        quantizers = program.quantizers.values()
        self.rounds = any(quantizer.role == "activation" for quantizer in quantizers)
        self.least = TIES_TOLERANCE if self.rounds else 0.0
        """On the root mean square of the difference, over that of the output."""
        if any(_is_in_16_bits(match.sites[0]) for match in quantizers):
            self.least = max(self.least, 5e-3)
        self._program, self._inputs = program, inputs
        self._spread = functools.cache(functools.partial(_spread, program, inputs))

    def widen(self, limit: float, even_floats: bool = False) -> None:
        if (self.rounds or even_floats) and math.isfinite(limit):
            self.least = max(self.least, limit)

    def allow_rounded_inputs(self) -> None:
        """A kernel for weights in groups rounds its input to 8 bits, group by group."""
        replay, matches = Replay(self._program), self._program.matches.values()
        grids = {x.node: x.layer.grid for x in matches if x.node.kind == "linear"}
        sizes = {node: grid.group_size for node, grid in grids.items() if grid and grid.group_size}

        def rounded(node: Node, call: Callable[[Any], Tensor], values: Values) -> Tensor:
            groups = values[node.args[0].index].unflatten(-1, (-1, sizes[node]))
            return call({0: token_quantize(groups, name="").flatten(-2)})

        if sizes:
            lowered = replay.overridden({node: {} for node in sizes}, on_call=rounded)
            self.widen(2 * distance(lowered(self._inputs), replay(self._inputs)), even_floats=True)

    def is_met_at_once(self, actual: list[Tensor], expected: list[Tensor]) -> bool:
        """Without measuring how far ties spread in this model."""
        return distance(actual, expected, beyond_float_errors=True) <= self.least

    def excess(self, actual: list[Tensor], expected: list[Tensor]) -> float | None:
        """The error of the worst output, if it is beyond the allowance."""
        error = distance(actual, expected, beyond_float_errors=True)
        if error > self.least and self.rounds:
            self.widen(2 * self._spread())
        return error if error > self.least else None


def distance(
    actual: list[Tensor], expected: list[Tensor], beyond_float_errors: bool = False
) -> float:
    """The root mean square of the difference, over that of the truth, in the worst part."""
    if len(actual) != len(expected):
        return math.inf
    errors = [0.0]
    for y, truth in zip(actual, expected, strict=True):
        exact = min(_FLOAT_DEPTH * tolerance(truth.dtype), max(tolerance(truth.dtype), 1e-3))
        for pair in split_parts(y.to(truth.device), truth):
            if not beyond_float_errors or relative_error(*pair) > exact:
                errors.append(rms_error(*pair))
    return max(errors)


def _is_in_16_bits(site: QuantizerCall) -> bool:
    """Such a toolkit rounds each value again when it multiplies by the scale."""
    return site.parameters is not None and site.node.dtype in (torch.float16, torch.bfloat16)


def _spread(program: Program, inputs: list[Tensor]) -> float:
    generator = torch.Generator().manual_seed(0)

    def dithered(name: str, x: Tensor, quantize: Callable[[], Tensor]) -> Tensor:
        if (grid := program.quantizers[name].quantizer.grid) is None:
            return quantize()
        noise = (2 * torch.rand(x.shape, generator=generator) - 1).to(x.device)
        return grid.snap(x + (_DITHER * noise * grid.broadcast(x)[0]).to(x.dtype))

    replay = Replay(program)
    plain, shaken = replay(inputs), replay.overridden(on_activation=dithered)(inputs)
    errors = (distance([x], [y]) for x, y in zip(shaken, plain, strict=True))
    return max(filter(math.isfinite, errors), default=0.0)
