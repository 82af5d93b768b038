"""Chooses the integers that minimise a layer's output error, by second-order error feedback.

This is GPTQ (Frantar et al., 2022, arXiv:2210.17323) in activation order. It aims at the float
model's output rather than at the layer's own, and can go on by coordinate descent.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .bounds import IntegerBounds
from .hessian import Blocking

_SPAN, _SMALL_COLUMN = 64, 1024


class Regularization(NamedTuple):
    """How far to distrust statistics that come from few samples."""

    damping: float
    """The pull towards the float weight, as a share of an input's energy plus the median."""
    compensation: float
    """The share of earlier layers' errors to make up for."""


LIGHT_DAMPING = Regularization(0.01, 1.0)
USUAL_DAMPING = Regularization(0.1, 0.6)
HEAVY_DAMPING = Regularization(2.0, 1.0)


class NormalEquations:
    """One layer's, with the columns in the order of their inputs' energy."""

    def __init__(
        self, weight: Tensor, gram: Tensor, cross: Tensor, blocking: Blocking, pooled: float
    ) -> None:
        """`pooled` is the share of the Hessian that is replaced by its Kronecker approximation."""
        self.weight, self.blocking = weight, blocking
        if blocking.taps > 1 and pooled:
            gram = _kronecker(gram, blocking.taps).lerp_(gram, 1 - pooled)
        self.order = gram.diagonal(dim1=1, dim2=2).float().argsort(dim=1, stable=True)
        self.gram = self._sorted(self._sorted(gram))
        self.cross = self._sorted(cross)

    def solver(self, regularization: Regularization) -> GPTQSolver | None:
        """`None` if the equations are too singular."""
        hessian = self.gram.clone()
        energy = hessian.diagonal(dim1=1, dim2=2)
        # The mean would be ruled by a language model's few outliers, and the median can be zero.
        typical = energy.median(1, keepdim=True).values.maximum(energy.mean(1, keepdim=True) / 100)
        energy += torch.where(typical > 0, regularization.damping * (typical + energy), 1.0)
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if failed.any():
            return None
        correction = torch.cholesky_solve(self.cross, factor).to(self.weight.dtype)
        # Each block would make up for all of the error by itself.
        correction *= regularization.compensation / self.blocking.count
        ideal = self.weight + self.as_matrix(correction)
        return GPTQSolver(self, ideal, hessian.to(ideal.dtype), factor.to(ideal.dtype))

    def as_columns(self, matrix: Tensor) -> Tensor:
        """(groups, outputs, columns) as (blocks, sorted columns, outputs)."""
        return self._sorted(self.blocking.split(matrix))

    def as_matrix(self, columns: Tensor) -> Tensor:
        return self.blocking.join(_rows(columns, self.order.argsort(1)).mT)

    def _sorted(self, matrix: Tensor) -> Tensor:
        return _rows(matrix.mT, self.order)


class GPTQSolver:
    """Minimises `(w - ideal) H (w - ideal)` for each row `w`. All matrices are weight matrices.

    They may hold several candidates for each row, stacked along the output axis.
    """

    def __init__(
        self, equations: NormalEquations, ideal: Tensor, hessian: Tensor, factor: Tensor
    ) -> None:
        self.ideal = ideal
        """The best real-valued weight."""
        self._equations, self._hessian, self._factor = equations, hessian, factor

    @property
    def energy(self) -> Tensor:
        """The Hessian's diagonal, as (groups, 1, columns)."""
        return self._equations.as_matrix(self._hessian.diagonal(dim1=1, dim2=2)[..., None])

    def round(self, bounds: IntegerBounds) -> Tensor:
        """Round the columns one by one, and pass each one's error on to the rest.

        With `H = L L^T` the error is `|delta L|^2`, so going back through `L` needs no inverse.
        """
        return self._pass(bounds, None)

    def descend(self, values: Tensor, bounds: IntegerBounds) -> Tensor:
        """Round every column again, given all the others."""
        return self._pass(bounds, values)

    def times_hessian(self, matrix: Tensor) -> Tensor:
        return self._equations.as_matrix(self._hessian @ self._equations.as_columns(matrix))

    def cost(self, values: Tensor) -> Tensor:
        """(groups, outputs)."""
        errors = values - self._stacked(values)
        return (errors * self.times_hessian(errors)).sum(2)

    def _stacked(self, like: Tensor) -> Tensor:
        return self.ideal.repeat(1, like.shape[1] // self.ideal.shape[1], 1)

    def _pass(self, bounds: IntegerBounds, start: Tensor | None) -> Tensor:
        """From the last column to the first. Column `i`'s error moves `j` by `pulls[i, j]`."""
        as_columns = self._equations.as_columns
        ideal = as_columns(self._stacked(bounds.scale))
        scale, low, high = map(as_columns, bounds)
        errors = torch.zeros_like(ideal) if start is None else ideal - as_columns(start)
        matrix = self._factor if start is None else self._hessian
        for span in _spans(ideal.shape[1]):
            known = slice(span.start if start is None else 0, None)
            pulls = matrix[:, known, span] / matrix.diagonal(dim1=1, dim2=2)[:, None, span]
            wanted = torch.baddbmm(ideal[:, span], pulls.mT, errors[:, known])
            local = pulls[:, span.start - known.start : span.stop - known.start]
            before = ideal[:, span] - errors[:, span]
            limits = (t[:, span] for t in (scale, low, high))
            errors[:, span] += _round_span(
                wanted - errors[:, span], before, local.mT.contiguous(), *limits
            )
        return self._equations.as_matrix(((ideal - errors) / scale).round_().mul_(scale))


def _round_span(wanted: Tensor, *others: Tensor) -> Tensor:
    """How much each column's error grows. Each is pulled by the growth of those after it.

    On small matrices NumPy's calls cost a quarter of torch's, and these lines suit both.
    """
    growth = torch.zeros_like(wanted)
    is_small = wanted.is_cpu and wanted[:, 0].numel() <= _SMALL_COLUMN
    parts: Any = [t.movedim(1, 0).unsqueeze(2) for t in (growth, wanted, *others)] + [growth]
    *by_column, grown = [t.numpy() for t in parts] if is_small else parts
    for result, value, before, pull, step, low, high in reversed(
        list(zip(*by_column, strict=True))
    ):
        result[...] = before - ((value + pull @ grown) / step).round().clip(low, high) * step
    return growth


def _rows(matrices: Tensor, order: Tensor) -> Tensor:
    groups, count, _ = matrices.shape
    offsets = torch.arange(groups, device=matrices.device)[:, None] * count
    return (
        matrices.flatten(0, 1).index_select(0, (order + offsets).flatten()).view(groups, count, -1)
    )


def _spans(count: int) -> Iterator[slice]:
    return (slice(max(stop - _SPAN, 0), stop) for stop in range(count, 0, -_SPAN))


def _kronecker(gram: Tensor, taps: int) -> Tensor:
    """The nearest product of a matrix over kernel taps and one over channels.

    It has far fewer free values, so few samples estimate it well.
    """
    blocks = gram.unflatten(2, (taps, -1)).unflatten(1, (taps, -1))
    channels = blocks.diagonal(dim1=1, dim2=3).sum(-1)
    places = blocks.diagonal(dim1=2, dim2=4).sum(-1)
    total = places.diagonal(dim1=1, dim2=2).sum(1).clamp(min=torch.finfo(gram.dtype).tiny)
    product = (places / total[:, None, None])[:, :, None, :, None] * channels[:, None, :, None, :]
    return product.reshape(gram.shape)
