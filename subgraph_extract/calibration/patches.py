"""Any layer as a matrix product: for each group, rows of input patches times a weight matrix."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..graph import ops
from ..modules.block import Block


class Patches:
    def __init__(self, block: Block) -> None:
        self.block, self.kernel = block, tuple(block.weight.shape[2:])
        self.groups = block.geometry.get("groups", 1)
        self.transposed = block.layer.kind in ops.TRANSPOSED

    def matrix(self, weight: Tensor) -> Tensor:
        """A weight as (groups, outputs, columns). Columns run over taps, then input channels."""
        grouped = weight.reshape(self.groups, -1, weight.shape[1], math.prod(self.kernel))
        return grouped.permute((0, 2, 3, 1) if self.transposed else (0, 1, 3, 2)).flatten(2)

    def weight(self, matrix: Tensor) -> Tensor:
        """The inverse of `matrix`."""
        grouped = matrix.unflatten(2, (math.prod(self.kernel), -1))
        grouped = grouped.permute((0, 3, 1, 2) if self.transposed else (0, 1, 3, 2))
        return grouped.reshape(self.block.weight.shape).contiguous()

    def batched(self, x: Tensor) -> Tensor:
        """An input or output as (samples, channels, *positions)."""
        if not self.kernel:
            return x.reshape(len(x) if x.dim() > 1 else 1, -1, x.shape[-1]).transpose(1, 2)
        return x if x.dim() == len(self.kernel) + 2 else x[None]

    def rows(self, x: Tensor, out_shape: torch.Size, samples: Tensor, places: Tensor) -> Tensor:
        """The (groups, rows, columns) from which the outputs at these flat places are made."""
        if not self.kernel:
            return x[samples, :, places][None]
        index, valid = samples[:, None], torch.ones((), dtype=torch.bool, device=x.device)
        taps = torch.unravel_index(
            torch.arange(math.prod(self.kernel), device=x.device), self.kernel
        )
        for axis, place in enumerate(torch.unravel_index(places[:, None], out_shape[2:])):
            at, hits = self._source(axis, place, taps[axis])
            valid = valid & hits & (at >= 0) & (at < x.shape[2 + axis])
            index = index * x.shape[2 + axis] + at
        pixels = x.movedim(1, -1).reshape(-1, x.shape[1])
        found = pixels.index_select(0, (index * valid).flatten()).mul_(valid.view(-1, 1))
        found = found.view(
            len(places), math.prod(self.kernel), self.groups, x.shape[1] // self.groups
        )
        return found.permute(2, 0, 1, 3).flatten(2)

    def total(self, x: Tensor) -> Tensor:
        """The sum of all the rows: the gradient of one output channel's sum, in each group."""
        if not self.kernel:
            return x.sum((0, 2))[None]
        inputs = x.shape[1]
        channels = (inputs, 1) if self.transposed else (self.groups, inputs // self.groups)
        with torch.enable_grad():
            probe = x.new_zeros(*channels, *self.kernel, requires_grad=True)
            self.block._call(x.sum(0, keepdim=True), probe, None).sum().backward()
        assert probe.grad is not None
        return self.matrix(probe.grad)[:, 0]

    def _source(self, axis: int, place: Tensor, tap: Tensor) -> tuple[Tensor, Tensor | bool]:
        """Where along an axis a tap reads the input, and whether it lands on an element."""
        geometry = self.block.geometry
        stride, dilation, padding = (
            geometry["stride"][axis],
            geometry["dilation"][axis],
            geometry["padding"],
        )
        if isinstance(padding, str):
            before = dilation * (self.kernel[axis] - 1) // 2 if padding == "same" else 0
        else:
            before = padding[axis]
        if not self.transposed:
            return place * stride - before + tap * dilation, True
        spread = place + before - tap * dilation
        return spread // stride, spread % stride == 0
