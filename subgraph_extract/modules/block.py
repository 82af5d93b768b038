"""The standalone module for one layer."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import GuardError
from ..graph import ops
from ..graph.grid import Grid, holding, scaled
from ..matching.layers import Layer
from .affine import Affine, FrozenBatchNorm


class Block(nn.Module):
    """Padding, the layer's functional call, any per-channel steps, and the batch norm.

    The weight is the value after its quantizers. Parameters are frozen until `requires_grad_()`.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        layer: Layer,
        weight: Tensor,
        bias: Tensor | None,
        geometry: dict[str, Any],
        pad: nn.Module | None = None,
        affine: Affine | None = None,
        batchnorm: FrozenBatchNorm | Affine | None = None,
    ) -> None:
        super().__init__()
        self.layer, self.geometry = layer, geometry
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.pad, self.affine, self.batchnorm = pad, affine, batchnorm
        self._foldable = True
        self._normed = False
        """Whether the batch norm is inside, frozen or folded."""
        self._folded: Tensor | None = None
        """The gain that went into the weight."""
        self._rank: int | None = None
        """Set when a batch norm was folded: on an input of another rank it had another axis."""
        self._example: Any = None
        """The shapes of the source's inputs, with which `write_back` runs it."""

    def forward(self, x: Tensor) -> Tensor:
        return self._finish(self._call(self._prepare(x), self.weight, self.bias))

    @property
    def grid(self) -> Grid | None:
        """The grid that `weight` lies on now, after any folding or editing, or `None`."""
        grid = self._source_grid()
        if grid is None or self._folded is None:
            return grid
        return scaled(grid, self._spread(self._folded))

    def extra_repr(self) -> str:
        return f"{self.layer.name!r}, {self.layer.kind}, weight={tuple(self.weight.shape)}"

    def _prepare(self, x: Tensor) -> Tensor:
        if self._rank is not None and x.dim() != self._rank:
            raise GuardError(
                f"The batch norm of {self.layer.name!r} was folded for inputs of {self._rank} "
                f'dimensions, not {x.dim()}. Add a batch axis, or use batchnorm="frozen".'
            )
        return x if self.pad is None else self.pad(x)

    def _call(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return getattr(F, self.layer.kind)(x, weight, bias, **self.geometry)

    def _finish(self, y: Tensor) -> Tensor:
        y = y if self.affine is None else self.affine(y)
        return y if self.batchnorm is None else self.batchnorm(y)

    def _coefficients(self) -> tuple[Tensor, Tensor]:
        """The foldable gain and shift of each channel after the call, in float64."""
        count = self.weight.shape[0]
        if self.layer.kind in ops.TRANSPOSED:
            count = self.weight.shape[1] * self.geometry["groups"]
        gain = torch.ones(count, dtype=torch.float64, device=self.weight.device)
        shift = torch.zeros_like(gain)
        for step in (self.affine, self.batchnorm if self._foldable else None):
            if step is not None:
                next_gain, next_shift = step.coefficients()
                gain, shift = gain * next_gain, shift * next_gain + next_shift
        return gain, shift

    def _spread(self, gain: Tensor) -> Tensor:
        """One value per output channel, shaped to multiply the weight."""
        gain, ones = gain.to(self.weight.device), [1] * (self.weight.dim() - 2)
        if self.layer.kind not in ops.TRANSPOSED:
            return gain.view(-1, 1, *ones)
        groups = self.geometry["groups"]
        per_group = gain.view(groups, -1, *ones)
        return (
            per_group if groups == 1 else per_group.repeat_interleave(len(self.weight) // groups, 0)
        )

    def _absorbed(self, gain: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias with a gain and a shift inside them, computed in float64."""
        weight = self.weight.detach().double() * self._spread(gain)
        bias = shift if self.bias is None else self.bias.detach().double() * gain + shift
        return weight.to(self.weight.dtype), bias.to(self.weight.dtype)

    def _source_grid(self) -> Grid | None:
        """The source's grid, with the integers that the weight has now."""
        if self.layer.grid is None:
            return None
        weight = self.weight.detach()
        if self._folded is not None:
            gain = self._spread(self._folded)
            weight = torch.where(gain == 0, weight, weight / gain).to(weight.dtype)
        return holding(self.layer.grid, weight)


def folded(block: Block) -> Block:
    """A block with its per-channel steps in its weight and bias. It shares what is unchanged."""
    norm = block.batchnorm if block._foldable else None
    if norm is None and block.affine is None:
        return block
    gain, shift = block._coefficients()
    weight, bias = block._absorbed(gain, shift)
    kept = None if block._foldable else block.batchnorm
    pad = copy.deepcopy(block.pad)
    result = Block(block.layer, weight, bias, block.geometry, pad, None, kept)
    result._foldable, result._example = block._foldable, block._example
    result._folded, result._normed = gain.cpu(), block._normed
    result._rank = weight.dim() if isinstance(norm, FrozenBatchNorm) else None
    return result
