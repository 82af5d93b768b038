"""A weight's grid as ONNX should hold it: positive scales, and no zero point where it had none."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ..extract.block import Block, folded_gain, unfolded_grid
from ..ir.grid import Grid, dequantized, per_scale, scaled
from ..ir.rounding import steps_of

ACCUMULATOR = 2**30
"""Half of what int32 holds. The other half is for the sum of products."""
_TYPES = [
    (4, torch.int8, torch.uint8),
    (8, torch.int8, torch.uint8),
    (16, torch.int16, torch.uint16),
]


class Stored(NamedTuple):
    grid: Grid
    gain: Tensor | None
    """What the dequantized weight is multiplied by, where its scales cannot hold that."""


def storage(grid: Grid, least_bits: int) -> tuple[torch.dtype, int]:
    """The type in which torch exports the integers, and the bits that they need of it."""
    low = min(grid.qmin, int(grid.zero_point.min()))
    high = max(grid.qmax, int(grid.zero_point.max()))
    for bits, signed, unsigned in _TYPES:
        if bits >= least_bits and low >= 0 and high < 2**bits:
            return unsigned, bits
        if bits >= least_bits and -(2 ** (bits - 1)) <= low and high < 2 ** (bits - 1):
            return signed, bits
    return torch.int32, 32


def stored_weight(grid: Grid, gain: Tensor | None, least_bits: int) -> Stored:
    """Of a weight on `grid`, times `gain`."""
    gain = torch.ones(()) if gain is None else gain
    integers = grid.integers()
    signs = grid.broadcast(integers)[0].sign()
    if grid.zero_point.any():
        if (result := scaled(grid, gain)) is not None:
            return Stored(result, None)
        return Stored(_scaled(grid, torch.ones(())), gain.float())
    if (positive := scaled(grid, gain.abs() * signs)) is None:
        return Stored(_scaled(grid, signs), (gain * signs).float())
    signs = torch.where(gain * signs < 0, -1, 1)
    mirrored, (dtype, bits) = positive.integers() * signs, storage(grid, least_bits)
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype.is_signed else (0, 2**bits - 1)
    if mirrored.min() < low or mirrored.max() > high:  # The lowest integer has no opposite.
        return Stored(positive, signs.float())
    return Stored(dataclasses.replace(positive, stored=mirrored, qmin=low, qmax=high), None)


def block_weight(block: Block, least_bits: int) -> Stored | None:
    if (grid := unfolded_grid(block)) is None:
        return None
    gain = None if block.folded_gain is None else folded_gain(block)
    stored = stored_weight(grid, gain, least_bits)
    return stored._replace(grid=_with_room_for_bias(stored.grid, block))


def _scaled(grid: Grid, gain: Tensor) -> Grid:
    result = scaled(grid, gain)
    assert result is not None
    return result


def _with_room_for_bias(grid: Grid, block: Block) -> Grid:
    """A runtime divides the bias by both scales, into int32. A faint channel's would overflow.

    Such a channel gets a larger scale. Its weights lose digits that its bias would hide anyway.
    """
    inputs = block.layer.input_grid
    if block.bias is None or inputs is None or grid.group_size is not None:
        return grid
    needed = block.op.spread(block.bias.data.abs().float() / inputs.scale.min() / ACCUMULATOR)
    least = per_scale(grid, needed.expand(block.weight.shape), torch.amax).clamp(min=1e-20)
    if (grid.scale >= least).all():
        return grid
    wider, weight = dataclasses.replace(grid, scale=grid.scale.maximum(least)), dequantized(grid)
    scale, zero = wider.broadcast(weight)
    return dataclasses.replace(
        wider, stored=(steps_of(weight, scale, grid.qmin - zero, grid.qmax - zero) + zero).int()
    )


def without_zero_point(grid: Grid) -> Grid:
    """The same values. With several zero points, its range is that of them all."""
    low, high = grid.qmin - int(grid.zero_point.max()), grid.qmax - int(grid.zero_point.min())
    stored = grid.stored
    if stored is not None:
        stored = grid.integers() - grid.broadcast(stored)[1].int()
    zero = torch.zeros_like(grid.zero_point)
    return dataclasses.replace(grid, zero_point=zero, qmin=low, qmax=high, stored=stored)


def centred(grid: Grid) -> Grid:
    """Without a zero point and in a signed type, if that takes no more bits."""
    moved, half = without_zero_point(grid), 2 ** (3 if grid.bits <= 4 and grid.group_size else 7)
    if moved.stored is not None:  # Only the integers that it has need to fit.
        moved = dataclasses.replace(
            moved, qmin=min(int(moved.stored.min()), -1), qmax=max(int(moved.stored.max()), 0)
        )
    return moved if -half <= moved.qmin and moved.qmax < half else grid
