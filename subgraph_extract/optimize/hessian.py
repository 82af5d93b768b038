"""A layer's Hessian, and the other sums from which its best weight and bias follow."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..ir.linear_op import LinearOp
from ..support import ranks
from ..support.devices import widest_float

_WIDE = 1024
"""Up to this width the sums are in float64, where the order of batches and ranks does not show."""
_BUFFERED_ELEMENTS = 2**23
_PANEL = 384
_MATRICES = 6
"""How many matrices of the Hessian's size are alive at once while a layer is solved."""
_LEAST_BUDGET, _NARROWEST = 2**28, 32


@dataclass(frozen=True)
class Blocking:
    """A Hessian that is too large keeps only `count` blocks of input channels on its diagonal."""

    taps: int = 1
    count: int = 1

    @staticmethod
    def within(budget: int, name: str, op: LinearOp) -> Blocking:
        channels, budget = op.input_channels // op.groups, max(budget, _LEAST_BUDGET)
        counts = [n for n in range(1, channels + 1) if channels % n == 0]
        counts = [n for n in counts if n == 1 or channels // n >= _NARROWEST]
        for count in counts:
            if Blocking(op.taps, count).bytes_needed(op) <= budget:
                return Blocking(op.taps, count)
        needed = Blocking(op.taps, counts[-1]).bytes_needed(op)
        raise ExtractionError(
            f"The Hessian of {name!r} needs a memory_budget of {needed:,} bytes. Raise it, or "
            "leave that layer out with layers=."
        )

    def bytes_needed(self, op: LinearOp) -> int:
        width = op.taps * op.input_channels // op.groups // self.count
        return _MATRICES * op.groups * self.count * width**2 * (8 if width <= _WIDE else 4)

    def split(self, matrix: Tensor) -> Tensor:
        """(groups, rows, columns) as (groups * blocks, rows, a block's columns)."""
        if self.count == 1:
            return matrix
        parts = matrix.unflatten(2, (self.taps, self.count, -1)).permute(0, 3, 1, 2, 4)
        return parts.flatten(3).flatten(0, 1)

    def join(self, matrix: Tensor) -> Tensor:
        if self.count == 1:
            return matrix
        parts = matrix.unflatten(2, (self.taps, -1)).unflatten(0, (-1, self.count))
        return parts.permute(0, 2, 3, 1, 4).flatten(2)


class Hessian:
    """For each group, the sums of `[patch, 1]` times `[patch, 1, residual]` over rows.

    The residual is what the layer should give, less what the float weight gives on the patch.
    """

    def __init__(self, like: Tensor, blocking: Blocking | None = None) -> None:
        self.blocking = blocking or Blocking()
        groups, outputs, columns = like.shape
        self.columns = columns // self.blocking.count
        dtype = widest_float(like.device) if self.columns <= _WIDE else torch.float32
        shape = groups * self.blocking.count, self.columns + 1, self.columns + 1 + outputs
        self.sums = like.new_zeros(shape, dtype=dtype)
        self._pending: list[Tensor] = []

    def add(self, patches: Tensor, residuals: Tensor) -> None:
        patches = self.blocking.split(patches)
        ones = patches.new_ones(*patches.shape[:2], 1)
        residuals = residuals.repeat_interleave(self.blocking.count, 0)
        self._pending.append(torch.cat([patches, ones, residuals], 2))
        if sum(rows.numel() for rows in self._pending) > _BUFFERED_ELEMENTS:
            self._flush()

    def close(self) -> None:
        """Add up all ranks' sums, and fill in the lower triangle."""
        self._flush()
        ranks.add_up(self.sums)
        for start in range(_PANEL, self.columns + 1, _PANEL):
            stop = min(start + _PANEL, self.columns + 1)
            self.sums[:, start:stop, :start] = self.sums[:, :start, start:stop].mT

    @property
    def count(self) -> float:
        return float(self.sums[0, self.columns, self.columns])

    def is_finite(self) -> bool:
        return math.isfinite(self.sums[:, self.columns].sum() + self.sums.diagonal(0, 1, 2).sum())

    def system(self, centred: bool) -> tuple[Tensor, Tensor]:
        """The normal equations. Centring leaves the mean error to the bias."""
        n = self.columns
        both = self.sums[:, :n]
        if centred:
            both = torch.baddbmm(
                both, self.sums[:, :n, n : n + 1], self.sums[:, n:], alpha=-1 / self.count
            )
        return both[:, :, :n], both[:, :, n + 1 :].mT

    def output_energy(self, matrix: Tensor, centred: bool) -> Tensor:
        """The sum of squares of each output that a weight gives. It takes an uncut Hessian."""
        matrix = matrix.to(self.sums.dtype)
        return ((matrix @ self.system(centred)[0]) * matrix).sum(2).flatten()

    def mean_error(self, change: Tensor) -> Tensor:
        """What each output lacks on average, when `change` is added to the float weight."""
        means = self.sums[:, self.columns :] / self.count
        patch = self.blocking.join(means[:, :, : self.columns])
        residual = means[:: self.blocking.count, 0, self.columns + 1 :]
        return (residual - (change.to(patch.dtype) @ patch.mT)[..., 0]).to(change.dtype)

    def _flush(self) -> None:
        """The matrix is symmetric, so only the panels on and above its diagonal are computed."""
        if self._pending:
            rows = torch.cat(self._pending, 1).to(self.sums.dtype)
            self._pending.clear()
            for start in range(0, self.columns + 1, _PANEL):
                stop = min(start + _PANEL, self.columns + 1)
                self.sums[:, start:stop, start:].baddbmm_(
                    rows[:, :, start:stop].mT, rows[:, :, start:]
                )
