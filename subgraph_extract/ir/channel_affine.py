"""A gain and a shift for each channel: what a batch norm, and any step before it, amounts to."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..support.devices import widened, widest_float
from .linear_op import LinearOp


class ChannelAffine(NamedTuple):
    """`y * gain + shift`. Both are flat, and in float64 where the device has it."""

    gain: Tensor
    shift: Tensor

    @staticmethod
    def identity(channels: int, device: torch.device | str) -> ChannelAffine:
        gain = torch.ones(channels, dtype=widest_float(torch.device(device)), device=device)
        return ChannelAffine(gain, torch.zeros_like(gain))

    def then(self, step: ChannelAffine) -> ChannelAffine:
        return ChannelAffine(self.gain * step.gain, self.shift * step.gain + step.shift)

    def inverse(self) -> ChannelAffine:
        """A channel whose gain is zero cannot be recovered, and maps to zero."""
        gain = torch.where(self.gain != 0, 1 / self.gain, 0)
        return ChannelAffine(gain, -self.shift * gain)

    def to(self, device: torch.device | str) -> ChannelAffine:
        dtype = widest_float(torch.device(device))
        return ChannelAffine(self.gain.to(device, dtype), self.shift.to(device, dtype))

    def fold(self, op: LinearOp, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weight and bias of a layer that includes this step."""
        folded = widened(weight.detach()) * op.spread(self.gain)
        shift = self.shift if bias is None else widened(bias.detach()) * self.gain + self.shift
        return folded.to(weight.dtype), shift.to(weight.dtype)
