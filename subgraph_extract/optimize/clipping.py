"""Searches for a weight's scales and zero points."""

import dataclasses

import torch
from torch import Tensor

from ..ir.grid import Grid, per_scale, product_type, spread
from ..ir.linear_op import LinearOp
from ..ir.rounding import steps_of
from .bounds import StorableWeights
from .gptq import GPTQSolver

_WIDENINGS = (0.9, 1.05, 1.2, 1.4, 1.7)
"""Error feedback needs more room than plain rounding does."""


def clipped_grid(grid: Grid, weight: Tensor, importance: Tensor, free_zero: bool) -> Grid:
    """For each scale, the best share of its weights' range, by weighted rounding error."""
    sign = grid.scale.sign()
    signed = weight * spread(grid, sign, weight)
    low, high = (
        per_scale(grid, signed, torch.amin).clamp(max=0),
        per_scale(grid, signed, torch.amax).clamp(min=0),
    )
    if free_zero:
        widest = (high - low) / (grid.qmax - grid.qmin)
    else:
        above, below = grid.qmax - grid.zero_point, grid.zero_point - grid.qmin
        widest = torch.maximum(high / above.clamp(min=1), -low / below.clamp(min=1))
    best, least = grid, _rounding_error(grid, weight, importance)
    for ratio in _clip_ratios(grid):
        scale = _storable(grid, widest * ratio * sign)
        zero = grid.zero_point
        if free_zero:  # The middle of the range stays where it is.
            middle = (grid.qmin + grid.qmax) / 2 - (low + high) / 2 * ratio**0.5 / scale.abs()
            zero = middle.round().clamp(grid.qmin, grid.qmax).int()
        candidate = dataclasses.replace(grid, scale=scale, zero_point=zero)
        error = _rounding_error(candidate, weight, importance)
        best, least = _where(error < least, candidate, best), torch.minimum(error, least)
    return dataclasses.replace(best, stored=None)


def best_widening(grid: Grid, solver: GPTQSolver, storable: StorableWeights) -> tuple[Grid, Tensor]:
    """Solve at several multiples of each channel's scale at once, and keep each channel's best."""
    grids = [dataclasses.replace(grid, scale=_storable(grid, grid.scale * x)) for x in _WIDENINGS]
    values = solver.round(storable.stacked(grids))
    choice = solver.cost(values).unflatten(1, (len(grids), -1)).argmin(1, keepdim=True)
    values = values.unflatten(1, (len(grids), -1)).take_along_dim(choice[..., None], 1)[:, 0]
    scale = torch.stack([x.scale for x in grids]).gather(0, choice.view(1, -1))[0]
    return dataclasses.replace(grid, scale=scale), values


def has_scale_per_row(op: LinearOp, grid: Grid) -> bool:
    return (
        grid.group_size is None and grid.axis == op.output_axis and len(grid.scale) == op.channels
    )


def refitted(op: LinearOp, grid: Grid, values: Tensor, solver: GPTQSolver) -> tuple[Grid, Tensor]:
    """The least-squares scales for the integers that `values` have, by conjugate gradients."""

    def summed(matrix: Tensor) -> Tensor:
        return per_scale(grid, op.weight(matrix), torch.sum)

    def times(gains: Tensor) -> Tensor:
        return op.matrix(weight * spread(grid, gains, weight))

    weight = op.weight(values)
    residual = summed(values * solver.times_hessian(solver.ideal - values))
    diagonal = summed(values.square() * solver.energy).clamp(min=torch.finfo(values.dtype).tiny)
    gains, direction = torch.ones_like(residual), residual / diagonal
    for _ in range(1 if grid.axis is None else 4):
        curvature = summed(values * solver.times_hessian(times(direction)))
        if has_scale_per_row(op, grid):  # Each row is a problem of its own.
            gains += (direction * residual / curvature).nan_to_num(0, 0, 0)
            break
        size = (residual * residual / diagonal).sum()
        step = (size / (direction * curvature).sum()).nan_to_num(0, 0, 0)
        gains, residual = gains + step * direction, residual - step * curvature
        turn = ((residual * residual / diagonal).sum() / size).nan_to_num(0, 0, 0)
        direction = residual / diagonal + turn * direction
    return _stretched(op, grid, values, gains.clamp(0.5, 2))


def amplified(op: LinearOp, grid: Grid, values: Tensor, gains: Tensor) -> tuple[Grid, Tensor]:
    """The same integers, with each output channel about `gains` times as large."""
    gains = op.spread(gains.nan_to_num(1, 1).clamp(1, 2)).expand(op.weight_shape)
    return _stretched(op, grid, values, per_scale(grid, gains, torch.mean))


def _stretched(op: LinearOp, grid: Grid, values: Tensor, gains: Tensor) -> tuple[Grid, Tensor]:
    """The same integers, on scales that are `gains` times as large."""
    scale, weight = _storable(grid, grid.scale * gains.to(grid.scale.dtype)), op.weight(values)
    weight = weight * spread(grid, (scale / grid.scale).to(values.dtype), weight)
    return dataclasses.replace(grid, scale=scale), op.matrix(weight)


def _clip_ratios(grid: Grid) -> list[float]:
    """Fewer bits, and more weights to a scale, are worth more clipping."""
    narrowest = min(0.9, 0.1 * 1.5 ** (grid.bits - 1)) ** (0.3 if grid.group_size else 1)
    count = 6 if grid.group_size else 16
    return [narrowest ** (step / (count - 1)) for step in range(count)]


def _rounding_error(grid: Grid, weight: Tensor, importance: Tensor) -> Tensor:
    scale, zero = grid.broadcast(weight)
    errors = steps_of(weight, scale, grid.qmin - zero, grid.qmax - zero).mul_(scale).sub_(weight)
    return per_scale(grid, errors.square_().mul_(importance), torch.sum)


def _storable(grid: Grid, scale: Tensor) -> Tensor:
    """In the source's precision. A scale too small for it, as of zeros alone, stays as it was."""
    dtype = product_type(grid, grid.scale.dtype)
    scale = scale.to(dtype).to(grid.scale.dtype)
    return torch.where(scale.abs() > max(torch.finfo(dtype).tiny, 1e-12), scale, grid.scale)


def _where(condition: Tensor, first: Grid, second: Grid) -> Grid:
    scale = torch.where(condition, first.scale, second.scale)
    zero = torch.where(condition, first.zero_point, second.zero_point)
    return dataclasses.replace(first, scale=scale, zero_point=zero)
