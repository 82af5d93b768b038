"""Chooses the integers that minimise a layer's output error, by second-order error feedback."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .bounds import IntegerBounds

_BLOCK = 64


class Regularization(NamedTuple):
    """How far to distrust statistics that come from few samples."""

    damping: float
    """The pull towards the float weight, as a share of an input's energy plus the mean."""
    compensation: float
    """The share of earlier layers' errors to make up for."""


class GPTQSolver:
    """One layer's normal equations. Tensors inside are (groups, columns, outputs)."""

    def __init__(
        self,
        weight: Tensor,
        bounds: IntegerBounds,
        gram: Tensor,
        cross: Tensor,
        taps: int,
        pooled: float,
    ) -> None:
        gram = gram.lerp(_separable(gram, taps), pooled) if taps > 1 else gram
        self.order = gram.diagonal(dim1=1, dim2=2).float().argsort(dim=1, stable=True)
        self.gram = self._sorted(self._sorted(gram))
        self.weight, self.cross = self._sorted(weight), self._sorted(cross)
        self.bounds = IntegerBounds(*map(self._sorted, bounds))

    def solve(self, regularization: Regularization, sweeps: int = 0) -> Tensor | None:
        """Values on the bounds, as a weight matrix. `None` if the equations are too singular.

        First comes the real-valued optimum. Then columns are rounded one by one, those of the
        most energetic inputs first, and each one's error is passed on to the rest. With
        `gram = L @ L.T` the error is `|delta @ L|^2`, so going back through `L` needs no inverse.
        Each sweep then rounds every column again, given all the others.
        """
        gram = self.gram.clone()
        energy = gram.diagonal(dim1=1, dim2=2)
        mean = energy.mean(1, keepdim=True)
        energy += torch.where(mean > 0, regularization.damping * (mean + energy), 1.0)
        factor, failed = torch.linalg.cholesky_ex(gram)
        if failed.any():
            return None
        correction = torch.cholesky_solve(self.cross, factor).to(self.weight.dtype)
        ideal = self.weight + regularization.compensation * correction
        errors = torch.zeros_like(ideal)
        for matrix in (factor, *[gram] * sweeps):
            self._sweep(
                ideal, errors, matrix.div_(matrix.diagonal(dim1=1, dim2=2)[:, None].clone())
            )
        chosen = ((ideal - errors) / self.bounds.scale).round_() * self.bounds.scale
        return chosen.take_along_dim(self.order.argsort(1)[..., None], 1).mT

    def _sweep(self, ideal: Tensor, errors: Tensor, pulls: Tensor) -> None:
        """Round the columns from last to first. Column `i`'s error moves `j` by `pulls[i, j]`."""
        for span in _spans(ideal.shape[1]):
            local = pulls[:, span, span].to(ideal.dtype).contiguous()
            wanted = ideal[:, span] + pulls[:, :, span].to(ideal.dtype).contiguous().mT @ errors
            parts = (wanted, *(t[:, span] for t in (ideal, errors, *self.bounds)))
            columns = zip(local[..., None].unbind(1), *(p.split(1, 1) for p in parts), strict=True)
            for pull, value, best, error, scale, low, high in reversed(list(columns)):
                result = (value - error).div_(scale).round_().clamp_(low, high).mul_(scale)
                change = (best - result).sub_(error)
                error += change
                wanted.addcmul_(pull, change)

    def _sorted(self, matrix: Tensor) -> Tensor:
        groups, _, columns = matrix.shape
        offsets = torch.arange(groups, device=matrix.device)[:, None] * columns
        return (
            matrix.mT.flatten(0, 1)
            .index_select(0, (self.order + offsets).flatten())
            .view(groups, columns, -1)
        )


def _spans(count: int) -> Iterator[slice]:
    return (slice(max(stop - _BLOCK, 0), stop) for stop in range(count, 0, -_BLOCK))


def _separable(gram: Tensor, taps: int) -> Tensor:
    """The Gram matrix if taps and channels varied independently. Few samples estimate that well."""
    blocks = gram.unflatten(2, (taps, -1)).unflatten(1, (taps, -1))
    channels = blocks.diagonal(dim1=1, dim2=3).sum(-1)
    places = blocks.diagonal(dim1=2, dim2=4).sum(-1)
    total = places.diagonal(dim1=1, dim2=2).sum(1).clamp(min=torch.finfo(gram.dtype).tiny)
    return torch.einsum("gkl,gab->gkalb", places / total[:, None, None], channels).reshape(
        gram.shape
    )
