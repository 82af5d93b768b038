"""The steps after a layer: a gain and a shift for each channel, and a frozen batch norm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ir.channel_affine import ChannelAffine
from ..support.devices import widened


class Affine(nn.Module):
    """`x * weight + bias`, on the axis that has `trailing` axes after it."""

    weight: Tensor
    bias: Tensor

    def __init__(self, gain: Tensor, shift: Tensor, trailing: int) -> None:
        super().__init__()
        self.register_buffer("weight", gain)
        self.register_buffer("bias", shift)
        self.shape = (-1, *[1] * trailing)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight.view(self.shape) + self.bias.view(self.shape)

    def coefficients(self) -> ChannelAffine:
        return ChannelAffine(widened(self.weight), widened(self.bias))


class FrozenBatchNorm(nn.Module):
    """Batch norm on its running statistics, for inputs of any rank, whatever `.train()` says."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, eps: float, **tensors: Tensor | None) -> None:
        super().__init__()
        self.eps = eps
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, tensors[name])

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, False, 0.0, self.eps)

    def coefficients(self) -> ChannelAffine:
        gain = torch.rsqrt(widened(self.running_var) + self.eps)
        gain = gain if self.weight is None else gain * self.weight
        shift = -gain * self.running_mean
        return ChannelAffine(gain, shift if self.bias is None else shift + self.bias)

    def extra_repr(self) -> str:
        return f"{len(self.running_mean)}, eps={self.eps}"
