"""The values that a source can store for each of a layer's weights."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..editing.invert import invert
from ..graph.interpreter import evaluate
from ..graph.node import Node
from ..quantizers.grid import Grid


class IntegerBounds(NamedTuple):
    """Each weight may be `scale` times an integer from `low` to `high`."""

    scale: Tensor
    low: Tensor
    high: Tensor


def integer_bounds(weight: Node, grid: Grid, zeros: Tensor) -> IntegerBounds:
    """The grid, narrowed by trying the source's quantizer out. Weights in `zeros` stay zero."""
    scale, zero = grid.broadcast(evaluate(weight))
    steps = grid.integers() - zero

    def unreachable(wanted: Tensor) -> Tensor:
        reached = evaluate(weight, invert(weight, wanted * scale))
        return (reached / scale - wanted).abs() > 0.25 + wanted.abs() * torch.finfo(
            reached.dtype
        ).eps

    low, high = ((end - zero).expand_as(steps) for end in (grid.qmin, grid.qmax))
    pinned = zeros & (steps == 0)
    if unreachable((steps / 2).trunc()).any():  # The quantizer takes its scale from the extremes.
        axes = [axis for axis in range(steps.dim()) if axis != grid.axis]
        least, most = steps.amin(axes, keepdim=True), steps.amax(axes, keepdim=True)
        low, high = torch.minimum(steps, least + 1), torch.maximum(steps, most - 1)
        pinned |= (steps == least) | (steps == most)
    nudged = torch.where(steps == 0, torch.where(high > 0, 1, -1), steps).clamp(low, high)
    pinned |= unreachable(nudged)  # A mask prunes them.
    low, high = (torch.where(pinned, steps, end) for end in (low, high))
    return IntegerBounds(scale.expand_as(steps), low, high)
