"""What an activation's values are worth to the outputs, and the range that costs those least.

An error `e` in the tensor adds `(g . e)^2` to the outputs' noise, where `g` is a probe's gradient.
Rounding errors are independent, so they count with `g^2`. Clipping moves all values one way, so
its errors are summed before they are squared.
"""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..ir.grid import Grid
from ..support import ranks

# A float's bits grow with its size, so its leading ones number bins of 4% from 2^-24 to 2^24.
_SHIFT, _FIRST_BIN, _BINS = 19, (127 - 24) << 4, 48 << 4
_BOUNDS = ((torch.arange(_BINS + 1, dtype=torch.int32) + _FIRST_BIN) << _SHIFT).view(torch.float32)
_EDGES, _WIDTHS = _BOUNDS[:-1].double() * (torch.arange(_BINS) > 0), _BOUNDS.diff()
_TAIL, _HEADROOM = 8, 1.5
"""So many of the samples' peaks tell how far new data goes, up to this many times the highest."""
_MOST_VALUES, _STRIDES = 2**17, (1, 3, 11, 23, 47)
"""Of a larger sample, every so many values are counted. Its peaks are exact."""
_LEAST_GAIN, _LEAST_SCALE, _MASK_GAP = 0.02, 1e-12, 5 << 4


class Histogram:
    """Of one quantizer's input. Its tensors are (scales, sides, ...), with negative values first.

    `ends` are magnitudes, and `limits` are the most that they may be.
    """

    def __init__(self, grid: Grid, has_free_zero: bool, limits: tuple[float, float]) -> None:
        self.grid, self._has_free_zero, self.limits = grid, has_free_zero, limits
        self._sums = torch.zeros(4, grid.scale.numel(), 2, _BINS)
        self._counts, self._probed, self._weights, self._shifts = self._sums
        self._peaks = torch.zeros(grid.scale.numel(), 2, 0)

    def add(self, x: Tensor, samples: int) -> Callable[[Tensor], None]:
        """Returns the hook for its gradient, which only some batches need to have."""
        values, scales = self._by_scale(x, samples), len(self._counts)
        values = values if values.sum().isfinite() else values.nan_to_num(0, 0, 0)
        peaks = torch.stack([-values.amin(2), values.amax(2)], 1).clamp(min=0).permute(2, 1, 0)
        self._peaks = _highest([self._peaks, peaks.cpu()])
        stride = next((n for n in _STRIDES if values[0].numel() <= n * _MOST_VALUES), _STRIDES[-1])
        values = values[..., ::stride].contiguous()
        # With many scales, the samples share a table. That is fair: their probes are independent.
        shape = (len(values), 1, 1) if scales == 1 else (1, scales, 1)
        tables = torch.arange(math.prod(shape), dtype=torch.int32, device=x.device).view(shape)
        bins = _bin_of(values.abs()).add_(values >= 0, alpha=_BINS).add_(tables, alpha=2 * _BINS)

        def total(weights: Tensor | None = None) -> Tensor:
            sums = bins.flatten().bincount(weights, tables.numel() * 2 * _BINS)
            return stride * sums.view(-1, scales, 2, _BINS).cpu()

        def on_gradient(gradient: Tensor | None) -> None:
            if gradient is not None:
                g = self._by_scale(gradient, samples)[..., ::stride].flatten().nan_to_num(0, 0, 0)
                self._probed += total().sum(0)
                self._weights += total(g.square()).sum(0)
                self._shifts += _beyond(_beyond(total(g)) * _WIDTHS).square_().sum(0)

        self._counts += total().sum(0)
        return on_gradient

    def close(self, signal: float) -> None:
        """Once the batches are added. `signal` is the outputs' energy."""
        ranks.add_up(sums := self._sums.clone())
        counts, probed, weights, shifts = sums.double()
        peaks = _highest(ranks.gather(self._peaks)).double()
        peaks = peaks if peaks.numel() else torch.zeros(len(peaks), 2, 1).double()
        if not weights.any():
            probed, weights = counts, _without_gradients(counts, signal)
        seen = probed.sum().clamp(min=1)
        more, typical = counts.sum() / seen, weights.sum() / seen
        # A saturated value has no gradient, so each counts with the mean of all that are clipped.
        means = (_beyond(weights) / _beyond(probed)).nan_to_num(float(typical))
        steps = _beyond(counts) * _WIDTHS
        squares = _beyond((2 * _beyond(steps) - steps) * _WIDTHS)
        self._clipping = (squares * means).maximum(more * shifts)
        small = (weights := more * weights.sum(1)) * _EDGES.square()
        self._zeroed, self._rounded = small.cumsum(1) - small, _beyond(weights)
        self._all_peaks, self._extremes, self._tail = peaks, peaks[..., :1], peaks[..., -1:]
        self._spread = (peaks - self._tail).sum(2, keepdim=True) / max(peaks.shape[2] - 1, 1)
        self._unforeseen = torch.zeros_like(self._extremes)

    def best_grid(self, keeps_old: bool) -> Grid:
        """It starts from the true extremes. With `keeps_old`, the quantizer's own is a rival."""
        limits = self._extremes.new_tensor(self.limits)[:, None]
        ladder = _EDGES.minimum(torch.minimum(self._extremes * _HEADROOM, limits))
        ends = self._spanning(self._extremes)
        for side in (1, 0, 1, 0) if self._has_free_zero else [slice(None)]:
            tried = ends.repeat(1, 1, _BINS)
            tried[:, side] = ladder[:, side]
            ends = self._better(ends, self._spanning(tried))
        grid, old = self.grid, self._room() * self.grid.scale.detach().cpu().view(-1, 1, 1)
        ends = self._chosen = self._better(old, ends) if keeps_old else ends
        scale = (ends.sum(1) / (grid.qmax - grid.qmin)).clamp(min=_LEAST_SCALE)
        zero = (grid.qmin + ends[:, 0] / scale).round()
        scale, zero = (x.view_as(grid.scale).to(grid.scale) for x in (scale, zero))
        scale = scale.where((ends != old).any(1).view_as(scale).to(scale.device), grid.scale)
        zero = zero.int() if self._has_free_zero else grid.zero_point
        return dataclasses.replace(grid, scale=scale, zero_point=zero)

    @property
    def foreseen(self) -> float:
        """The outputs' noise with the best grid."""
        return float(self._error(self._chosen, weighs_rarity=False).sum())

    @property
    def clipped_sides(self) -> list[int]:
        return [side for side in (0, 1) if self._clips(self._chosen)[:, side].any()]

    def correct(self, side: int, noise: float) -> None:
        """Takes the `noise` that the best grid's clipping on one side was measured to cause."""
        unforeseen = max(noise - float(self._clipped(self._chosen)[:, side].sum()), 0.0)
        scales = max(int(self._clips(self._chosen)[:, side].sum()), 1)
        self._unforeseen[:, side] = unforeseen / scales

    def _error(self, ends: Tensor, weighs_rarity: bool = True) -> Tensor:
        """The outputs' noise, for each scale and each candidate along the last axis."""
        step = ends.sum(1) / (self.grid.qmax - self.grid.qmin) / math.sqrt(12)
        bins = _bin_of(step).long()
        rounding = self._zeroed.gather(1, bins) + self._rounded.gather(1, bins) * step.square()
        # Beyond the highest peaks, new samples are taken to thin out exponentially.
        decay = ((self._tail - ends).clamp(max=0) / self._spread.clamp(min=1e-30)).exp()
        # An error that few samples bear counts for more: it may be what the model is there to find.
        bearers = (self._all_peaks[..., None] > ends[:, :, None]).sum(2).clamp(min=1)
        rarity = self._all_peaks.shape[2] / bearers if weighs_rarity else 1
        clipping = (self._clipped(ends) * rarity).maximum(self._clipped(self._tail) * decay)
        return rounding + (clipping + self._unforeseen * self._clips(ends)).sum(1)

    def _clips(self, ends: Tensor) -> Tensor:
        return ends < self._extremes * (1 - 1e-6)

    def _room(self) -> Tensor:
        """The steps on either side of zero."""
        zero = self.grid.zero_point.cpu().double().view(-1, 1)
        return torch.stack([zero - self.grid.qmin, self.grid.qmax - zero], 1)

    def _spanning(self, ends: Tensor) -> Tensor:
        """The nearest ends that hold these, and that the zero point allows."""
        if self._has_free_zero:
            return ends
        room = self._room()
        return room * (ends / room).where(room > 0, 0).amax(1, keepdim=True)

    def _better(self, ends: Tensor, candidates: Tensor) -> Tensor:
        errors = self._error(candidates).where(candidates.sum(1) > 0, math.inf)
        least, best = errors.min(1, keepdim=True)
        gains = least < (1 - _LEAST_GAIN) * self._error(ends)
        return candidates.gather(2, best[:, None].expand_as(ends)).where(gains[:, None], ends)

    def _clipped(self, ends: Tensor) -> Tensor:
        return self._clipping.gather(2, _bin_of(ends).long()) * self._clips(ends)

    def _by_scale(self, x: Tensor, samples: int) -> Tensor:
        """As (samples, scales, positions)."""
        x, axis = x.detach().float(), self.grid.axis
        has_rows = x.shape[:1] == (samples,) and axis != 0
        x = x if axis is None else x.movedim(axis, int(has_rows))
        return x.reshape(samples if has_rows else 1, len(self._counts), -1)


def _bin_of(sizes: Tensor) -> Tensor:
    return (sizes.float().view(torch.int32) >> _SHIFT).sub_(_FIRST_BIN).clamp_(0, _BINS - 1)


def _beyond(table: Tensor) -> Tensor:
    """The sum over each bin and all further from zero."""
    return table.flip(-1).cumsum(-1).flip(-1)


def _highest(peaks: list[Tensor]) -> Tensor:
    return torch.cat(peaks, 2).sort(2, descending=True).values[..., : _TAIL + 1]


def _without_gradients(counts: Tensor, signal: float) -> Tensor:
    """All values count alike, as if the outputs had this tensor's SQNR. A mask's constant, which
    is far from all the others, does not count.
    """
    used = counts.flatten(0, 1).any(0)[1:].nonzero().flatten() + 1
    gaps = used[1:][(used.diff() > _MASK_GAP) & (_EDGES[used[1:]] > 1000)]
    counts = counts * (torch.arange(_BINS) < min(gaps.tolist(), default=_BINS))
    return counts * signal / (counts * _EDGES.square()).sum().clamp(min=1e-30)
