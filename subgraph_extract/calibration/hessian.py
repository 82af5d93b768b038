"""The sums from which a layer's output error follows, for any weight and bias."""

from __future__ import annotations

import torch
from torch import Tensor

from ..support import ranks

# Up to this width the sums are in float64, where the order of batches and ranks does not show.
_WIDE = 1024
_BUFFERED_ELEMENTS = 2**23
_PANEL = 384


class Hessian:
    """Of the rows `[patch, 1, residual]`, for each group: their Gram matrix.

    The residual is the float model's output, less that of the float weight on the patch.
    """

    def __init__(self, like: Tensor) -> None:
        groups, self.outputs, self.columns = like.shape
        dtype = torch.float64 if self.columns <= _WIDE else torch.float32
        width = self.columns + self.outputs + 1
        self.gram = like.new_zeros(groups, self.columns + 1, width, dtype=dtype)
        self.energy = like.new_zeros(groups, self.outputs, dtype=torch.float64)
        """Of the residuals. Their products with each other are never needed."""
        self.signal = like.new_zeros((), dtype=torch.float64)
        self._pending: list[Tensor] = []

    def add(self, patches: Tensor, residuals: Tensor, outputs: Tensor) -> None:
        self.signal += outputs.square().sum()
        ones = patches.new_ones(*patches.shape[:2], 1)
        self._pending.append(torch.cat([patches, ones, residuals], 2))
        self.energy += residuals.double().square().sum(1)
        if sum(rows.numel() for rows in self._pending) > _BUFFERED_ELEMENTS:
            self._flush()

    def close(self) -> None:
        """Add up all ranks' sums, and fill in the lower triangle."""
        self._flush()
        ranks.add_up(self.gram, self.energy, self.signal)
        for start in range(_PANEL, self.columns + 1, _PANEL):
            stop = min(start + _PANEL, self.columns + 1)
            self.gram[:, start:stop, :start] = self.gram[:, :start, start:stop].mT

    def absorb(self, other: Hessian) -> None:
        self.gram += other.gram
        self.energy += other.energy
        self.signal += other.signal

    @property
    def count(self) -> float:
        return float(self.gram[0, self.columns, self.columns])

    def system(self, centred: bool) -> tuple[Tensor, Tensor]:
        """The normal equations. Centring leaves the mean error to the bias."""
        n = self.columns
        both = self.gram[:, :n]
        if centred:
            both = torch.baddbmm(
                both, self.gram[:, :n, n : n + 1], self.gram[:, n:], alpha=-1 / self.count
            )
        return both[:, :, :n], both[:, :, n + 1 :].mT

    def error(self, change: Tensor, shift: Tensor) -> Tensor:
        """Each output's squared error, when this is added to the float weight and to its output."""
        n = self.columns + 1
        both = torch.cat([change, shift[..., None]], 2).to(self.gram.dtype)
        return self.energy + ((both @ self.gram[:, :, :n] - 2 * self.gram[:, :, n:].mT) * both).sum(
            2
        )

    def _flush(self) -> None:
        """The matrix is symmetric, so only the panels on and above its diagonal are computed."""
        if self._pending:
            rows = torch.cat(self._pending, 1).to(self.gram.dtype)
            self._pending.clear()
            for start in range(0, self.columns + 1, _PANEL):
                stop = min(start + _PANEL, self.columns + 1)
                self.gram[:, start:stop, start:].baddbmm_(
                    rows[:, :, start:stop].mT, rows[:, :, start:]
                )
