"""The values that a source can store for each of a layer's weights."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ..extract.invert import invert
from ..ir.find_quantizer import constant_site
from ..ir.grid import SAFE_PEAK, Grid, peak_integer, per_scale, spread
from ..ir.interpreter import evaluate
from ..ir.linear_op import LinearOp
from ..ir.node import Node, ancestors
from ..ir.quantizer_call import QuantizerCall


class IntegerBounds(NamedTuple):
    """Each weight may be `scale` times an integer from `low` to `high`. All are matrices."""

    scale: Tensor
    low: Tensor
    high: Tensor


class StorableWeights:
    """Which weights of a layer can change, and how far."""

    def __init__(self, op: LinearOp, weight: Node, grid: Grid, zeros: Tensor) -> None:
        """Weights that are zero in the float model too, as `zeros` says, were pruned."""
        self.op = op
        scale, zero = grid.broadcast(zeros)
        self._steps = grid.integers() - zero
        self._pinned = zeros & (self._steps == 0)
        self._extremes: tuple[Tensor, Tensor] | None = None
        site = constant_site(weight)
        is_computed = site is None or (site.source is not None and site.source.kind != "constant")
        if site is None or is_computed or not site.settings or _follows_weight(site):
            self._try_out(weight, grid, scale, zero)

    def bounds(self, grid: Grid) -> IntegerBounds:
        scale, zero = (t.expand_as(self._steps) for t in grid.broadcast(self._steps))
        low, high = grid.qmin - zero, grid.qmax - zero
        if self._extremes is not None:
            low, high = self._extremes
        if self._pinned.any():
            low, high = (torch.where(self._pinned, self._steps, end) for end in (low, high))
        return IntegerBounds(*map(self.op.matrix, (scale, low, high)))

    def stacked(self, grids: list[Grid]) -> IntegerBounds:
        """One after another along the output axis, so that one solve serves all."""
        parts = zip(*map(self.bounds, grids), strict=True)
        return IntegerBounds(*(torch.cat(part, 1) for part in parts))

    def _try_out(self, weight: Node, grid: Grid, scale: Tensor, zero: Tensor) -> None:
        steps = self._steps

        def unreachable(wanted: Tensor) -> Tensor:
            reached = evaluate(weight, invert(weight, wanted * scale))
            return (reached / scale - wanted).abs() > 0.01 + wanted.abs() * max(
                grid.eps, torch.finfo(reached.dtype).eps
            )

        low, high = ((end - zero).expand_as(steps) for end in (grid.qmin, grid.qmax))
        if unreachable((steps / 2).trunc()).any():  # Its scale comes from its extremes.
            ends = (per_scale(grid, steps, end) for end in (torch.amin, torch.amax))
            least, most = (spread(grid, end, steps) for end in ends)
            low, high = torch.minimum(steps, least + 1), torch.maximum(steps, most - 1)
            self._extremes = low, high
            self._pinned |= (steps == least) | (steps == most)
        nudged = torch.where(steps == 0, torch.where(high > 0, 1, -1), steps).clamp(low, high)
        self._pinned |= unreachable(torch.where(self._pinned, steps, nudged))  # A mask prunes them.


def usable(grid: Grid) -> Grid:
    """Weights that use 7 of their 8 bits keep to them, or kernels without VNNI would saturate."""
    is_plain_byte = grid.bits == 8 and not grid.zero_point.any()
    if is_plain_byte and SAFE_PEAK // 2 < peak_integer(grid) <= SAFE_PEAK:
        return dataclasses.replace(grid, qmin=max(grid.qmin, -SAFE_PEAK), qmax=SAFE_PEAK)
    return grid


def _follows_weight(site: QuantizerCall) -> bool:
    """Whether the quantizer's parameters are computed from what it quantizes."""
    if site.source is None:
        return False
    nodes = ancestors([site.node], lambda node: node is site.source)
    return sum(site.source in node.inputs for node in nodes) > 1
