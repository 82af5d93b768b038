"""A small encoder-decoder, for the examples and benchmarks."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def unit(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU())


class EncoderDecoder(nn.Module):
    """Its decoder has a plain, a grouped and a depthwise transposed convolution."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.stem = unit(nn.Conv2d(3, width, 3, 2, 1, padding_mode="reflect"))
        self.down = unit(nn.Conv2d(width, 2 * width, 3, 2, 1, bias=False))
        self.middle = unit(nn.Conv2d(2 * width, 4 * width, 3, 2, 1))
        self.up = unit(nn.ConvTranspose2d(4 * width, 2 * width, 4, 2, 1))
        self.grouped = unit(nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1, groups=4))
        self.depthwise = unit(nn.ConvTranspose2d(width, width, 4, 2, 1, groups=width))
        self.head = nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(self.stem(x))
        return self.head(self.depthwise(self.grouped(self.up(self.middle(skip)) + skip)))


def encoder_decoder(width: int = 16) -> nn.Module:
    """With seeded random weights, and the batch-norm statistics of noise."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = EncoderDecoder(width)
        for _ in range(30):
            model(torch.randn(4, 3, 32, 32))
    return model.eval()


class UNet(nn.Module):
    """Two levels, with pools on the way down and concatenated skips on the way up."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        sizes = [width, 2 * width, 4 * width]
        self.down = nn.ModuleList(
            unit(nn.Conv2d(a, b, 3, 1, 1)) for a, b in zip([3, *sizes], sizes, strict=False)
        )
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in sizes[1::-1])
        self.merge = nn.ModuleList(unit(nn.Conv2d(2 * n, n, 3, 1, 1)) for n in sizes[1::-1])
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2)))
        y = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            y = merge(torch.cat([skips.pop(), up(y)], 1))
        return self.head(y)
