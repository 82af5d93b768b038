"""A layer's geometry: its call, and the matrix product that it amounts to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import ops
from .interpreter import evaluate
from .node import Node


@dataclass  # Torch 2.11 cannot compile code that makes a frozen one.
class LinearOp:
    """A convolution, transposed convolution or linear layer, without its tensors.

    For each group, its output is rows of input patches times a weight matrix.
    """

    kind: str
    """The name of its function in `torch.nn.functional`."""
    weight_shape: tuple[int, ...]
    geometry: dict[str, Any]
    """That function's other keyword arguments."""

    @staticmethod
    def of(layer: Node) -> LinearOp:
        geometry = {key: x for key, x in layer.kwargs.items() if key not in ("weight", "bias")}
        return LinearOp(layer.kind, layer.kwargs["weight"].shape, evaluate(geometry))

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return getattr(F, self.kind)(x, weight, bias, **self.geometry)

    @property
    def transposed(self) -> bool:
        return self.kind in ops.TRANSPOSED

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight_shape[2:]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def groups(self) -> int:
        return self.geometry.get("groups", 1)

    @property
    def is_depthwise(self) -> bool:
        is_plain = self.kind in ops.CONVOLUTIONS and self.groups > 1
        return is_plain and self.weight_shape[:2] == (self.groups, 1)

    @property
    def tiles(self) -> bool:
        """Whether it is a transposed convolution that turns each pixel into a tile of its own."""
        given = self.geometry
        if self.kind != "conv_transpose2d" or any((*given["padding"], *given["output_padding"])):
            return False
        return self.kernel == tuple(given["stride"]) and self.groups == max(given["dilation"]) == 1

    @property
    def channels(self) -> int:
        """Of the output."""
        return self.weight_shape[1] * self.groups if self.transposed else self.weight_shape[0]

    @property
    def input_channels(self) -> int:
        return self.weight_shape[0] if self.transposed else self.weight_shape[1] * self.groups

    @property
    def channel_axis(self) -> int:
        """Of the input and the output, counted from the end."""
        return -len(self.kernel) - 1

    @property
    def output_axis(self) -> int:
        """The weight's axis along which output channels lie."""
        return 1 if self.transposed else 0

    def small_input_shape(self) -> tuple[int, ...]:
        reach = max(self.geometry.get("dilation", [1]))
        return 2, self.input_channels, *(size * reach + 8 for size in self.kernel)

    def spread(self, gain: Tensor) -> Tensor:
        """One value per output channel, shaped to multiply the weight."""
        ones = [1] * len(self.kernel)
        if not self.transposed:
            return gain.view(-1, 1, *ones)
        per_group = gain.view(self.groups, -1, *ones)
        if self.groups == 1:
            return per_group
        return per_group.repeat_interleave(self.weight_shape[0] // self.groups, 0)

    def matrix(self, weight: Tensor) -> Tensor:
        """A weight as (groups, outputs, columns). Columns run over taps, then input channels."""
        grouped = weight.reshape(self.groups, -1, weight.shape[1], self.taps)
        return grouped.permute((0, 2, 3, 1) if self.transposed else (0, 1, 3, 2)).flatten(2)

    def weight(self, matrix: Tensor) -> Tensor:
        """The inverse of `matrix`."""
        grouped = matrix.unflatten(2, (self.taps, -1))
        grouped = grouped.permute((0, 3, 1, 2) if self.transposed else (0, 1, 3, 2))
        return grouped.reshape(self.weight_shape).contiguous()

    def batched(self, x: Tensor) -> Tensor:
        """An input or output as (samples, channels, *positions)."""
        if not self.kernel:
            return x.reshape(len(x) if x.dim() > 1 else 1, -1, x.shape[-1]).transpose(1, 2)
        return x if x.dim() == len(self.kernel) + 2 else x[None]

    def patches(
        self, x: Tensor, out_shape: Sequence[int], samples: Tensor, places: Tensor
    ) -> Tensor:
        """The (groups, rows, columns) from which the outputs at these flat places are made."""
        if not self.kernel:
            return x[samples, :, places][None]
        index, valid = samples[:, None], torch.ones((), dtype=torch.bool, device=x.device)
        taps = torch.unravel_index(torch.arange(self.taps, device=x.device), self.kernel)
        for axis, place in enumerate(torch.unravel_index(places[:, None], out_shape[2:])):
            at, hits = self._source(axis, place, taps[axis])
            valid = valid & hits & (at >= 0) & (at < x.shape[2 + axis])
            index = index * x.shape[2 + axis] + at
        pixels = x.movedim(1, -1).reshape(-1, x.shape[1])
        found = pixels.index_select(0, (index * valid).flatten()).mul_(valid.view(-1, 1))
        found = found.view(len(places), self.taps, self.groups, x.shape[1] // self.groups)
        return found.permute(2, 0, 1, 3).flatten(2)

    def _source(self, axis: int, place: Tensor, tap: Tensor) -> tuple[Tensor, Tensor | bool]:
        """Where along an axis a tap reads the input, and whether it lands on an element."""
        stride, dilation = self.geometry["stride"][axis], self.geometry["dilation"][axis]
        padding = self.geometry["padding"]
        if isinstance(padding, str):
            before = dilation * (self.kernel[axis] - 1) // 2 if padding == "same" else 0
        else:
            before = padding[axis]
        if not self.transposed:
            return place * stride - before + tap * dilation, True
        spread = place + before - tap * dilation
        return spread // stride, spread % stride == 0
