"""Signal-to-quantization-noise ratios, summed over batches."""

from __future__ import annotations

import math

import torch
from torch import Tensor


class SQNRMeter:
    """The energy of a signal, and that of another's difference from it."""

    def __init__(self, signal: float = 0.0, noise: float = 0.0) -> None:
        self.signal, self.noise = signal, noise

    def add(self, actual: Tensor, expected: Tensor) -> Tensor:
        """Returns the difference."""
        expected = expected.to(actual.device, torch.promote_types(actual.dtype, torch.float32))
        difference = actual - expected
        self.signal += float(expected.square().sum())
        self.noise += float(difference.square().sum())
        return difference

    def add_all(self, actual: list[Tensor], expected: list[Tensor]) -> None:
        for y, truth in zip(actual, expected, strict=False):
            if y.shape == truth.shape:  # A detector finds more boxes or fewer.
                self.add(y, truth)

    @property
    def sqnr(self) -> float:
        """In decibels."""
        if self.noise <= 0 or not self.signal:
            return -math.inf if self.noise > 0 else math.inf
        return 10 * (math.log10(self.signal) - math.log10(self.noise))
