"""A histogram of an activation, and the range that has the least squared error on it."""

from __future__ import annotations

import dataclasses
import itertools

import torch
from torch import Tensor

from ..analysis.positions import counted
from ..analysis.sqnr import SQNRMeter
from ..ir.grid import Grid
from ..support import ranks

# A float's bits grow with its size, so its leading ones number bins of 3% from 2^-24 to 2^24.
_SHIFT, _FIRST_BIN, _BINS = 18, (127 - 24) << 5, 48 << 5
_RATIOS = [0.03 ** (step / 39) for step in range(40)]


class Histogram:
    """Of one quantizer's inputs, for each of its scales: negative values, then the others."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.counts = torch.zeros(grid.scale.numel(), 2, _BINS, dtype=torch.int64)

    def add(self, channels: Tensor) -> None:
        """Takes (positions, scales)."""
        values = channels.detach().float().contiguous().cpu()
        bins = (values.abs().view(torch.int32) >> _SHIFT).sub_(_FIRST_BIN).clamp_(0, _BINS - 1)
        bins += (values >= 0) * _BINS
        if len(self.counts) > 1:
            bins += torch.arange(len(self.counts), dtype=torch.int32) * 2 * _BINS
        self.counts += bins.flatten().bincount(minlength=self.counts.numel()).view_as(self.counts)

    def close(self) -> None:
        ranks.add_up(self.counts)

    def best_grid(self, free_zero: bool) -> Grid:
        grid, (values, counts) = self.grid, self._occupied()
        if not len(values):
            return grid
        seen = torch.where(counts > 0, values, 0)
        low, high = seen.amin(1).clamp(max=0), seen.amax(1).clamp(min=0)
        best = grid.scale.flatten().float().cpu(), grid.zero_point.flatten().float().cpu()
        least, zero = self._error(values, counts, *best), best[1]
        free_zero = free_zero and bool(low.any())
        ends = (
            itertools.product(_RATIOS[:24:3], _RATIOS)
            if free_zero
            else zip(_RATIOS, _RATIOS, strict=True)
        )
        for below, above in ends:
            if free_zero:
                scale = (high * above - low * below) / (grid.qmax - grid.qmin)
                zero = (grid.qmin - low * below / scale).round()
            else:
                room = (grid.qmax - zero).clamp(min=1), (zero - grid.qmin).clamp(min=1)
                scale = above * torch.maximum(high / room[0], -low / room[1] * (zero > grid.qmin))
            error = self._error(values, counts, scale, zero)
            better = (error < least) & (scale > 1e-7)
            best = torch.where(better, scale, best[0]), torch.where(better, zero, best[1])
            least = torch.where(better, error, least)
        scale, zero = (t.view_as(grid.scale).to(grid.scale.device) for t in best)
        return dataclasses.replace(grid, scale=scale.to(grid.scale.dtype), zero_point=zero.int())

    def sqnr(self, grid: Grid) -> float:
        values, counts = self._occupied()
        noise = self._error(
            values, counts, grid.scale.flatten().cpu(), grid.zero_point.flatten().cpu()
        )
        return SQNRMeter(float((counts * values.square()).sum()), float(noise.sum())).sqnr

    def _occupied(self) -> tuple[Tensor, Tensor]:
        """The outer edges of the bins that any scale has values in, and the counts there."""
        numbers = torch.arange(_FIRST_BIN + 1, _FIRST_BIN + 1 + _BINS, dtype=torch.int32)
        edges = (numbers << _SHIFT).view(torch.float32)
        edges[0] = 0
        counts = self.counts.flatten(1)
        return torch.cat([-edges, edges])[counts.any(0)], counts[:, counts.any(0)].float()

    def _error(self, values: Tensor, counts: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        """Bins can be wider than steps, so rounding counts with its mean square."""
        scale, zero = scale[:, None], zero[:, None]
        kept = values.clamp((self.grid.qmin - zero) * scale, (self.grid.qmax - zero) * scale)
        rounding = torch.where(values.abs() < scale / 2, values.square(), scale.square() / 12)
        return (counts * torch.where(kept == values, rounding, (values - kept).square())).sum(1)


def by_scale(grid: Grid, x: Tensor, mask: Tensor | None) -> Tensor:
    """The values that count, as (positions, scales)."""
    if grid.axis is not None:
        return counted(x, mask, grid.axis)
    return (x if mask is None else counted(x, mask)).reshape(-1, 1)
