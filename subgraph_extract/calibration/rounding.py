"""Chooses the integers that minimise a layer's output error, by second-order error feedback."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK = 64


class Lattice(NamedTuple):
    """Each weight may be `scale` times an integer from `low` to `high`. All are matrices."""

    scale: Tensor
    low: Tensor
    high: Tensor


def choose(weight: Tensor, lattice: Lattice, gram: Tensor, cross: Tensor, damping: float) -> Tensor | None:
    """The values on the lattice with the least output error, pulled towards the float `weight`.

    First comes the real-valued optimum, which also makes up for the errors of earlier layers.
    Then columns are rounded one by one, those of the most energetic inputs first, and each
    column's error is passed on to the rest. With `gram = L @ L.T` the error is `|delta @ L|^2`,
    so going through `L` from its last column needs no inverse. `None` if `gram` is too singular.
    """
    energy = gram.diagonal(dim1=1, dim2=2)
    order = energy.float().argsort(dim=1, stable=True)
    mean = energy.mean(1, keepdim=True)
    gram = torch.stack([g[o][:, o] for g, o in zip(gram, order, strict=True)])
    gram.diagonal(dim1=1, dim2=2).add_(torch.where(mean > 0, damping * mean, 1.0))
    factor, failed = torch.linalg.cholesky_ex(gram)
    if failed.any():
        return None

    def by_column(matrix: Tensor) -> Tensor:
        return matrix.mT.take_along_dim(order[..., None], 1).contiguous()

    ideal = by_column(weight) + torch.cholesky_solve(by_column(cross), factor).to(weight.dtype)
    factor = factor.div_(factor.diagonal(dim1=1, dim2=2)[:, None].clone()).to(weight.dtype)
    rounded = _feed_back(ideal, Lattice(*map(by_column, lattice)), factor)
    return rounded.take_along_dim(order.argsort(1)[..., None], 1).mT


def _feed_back(ideal: Tensor, lattice: Lattice, factor: Tensor) -> Tensor:
    """Tensors are (groups, columns, outputs), and `factor` is lower triangular with a unit diagonal."""
    chosen, errors = ideal.clone(), torch.zeros_like(ideal)
    for stop in range(ideal.shape[1], 0, -_BLOCK):
        start = max(stop - _BLOCK, 0)
        block = chosen[:, start:stop]
        block += factor[:, stop:, start:stop].mT @ errors[:, stop:]
        local = factor[:, start:stop, start:stop].contiguous()
        parts = (block, ideal[:, start:stop], errors[:, start:stop], *(t[:, start:stop] for t in lattice))
        columns = zip(local[..., None].unbind(1), *(part.split(1, 1) for part in parts), strict=True)
        for pull, value, best, error, scale, low, high in reversed(list(columns)):
            result = value.div(scale).round_().clamp_(low, high).mul_(scale)
            block.addcmul_(pull, torch.sub(best, result, out=error))
            value.copy_(result)
    return chosen
