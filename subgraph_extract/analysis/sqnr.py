"""Signal-to-quantization-noise ratios, summed over batches."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from ..support.devices import at_least_float32


@dataclass
class SQNRMeter:
    """The energy of a signal, and that of another's difference from it."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, actual: Tensor, expected: Tensor) -> Tensor:
        """Returns the difference. An infinity in both is no signal, and in one is endless noise."""
        expected = expected.to(actual.device, at_least_float32(actual.dtype))
        difference = actual - expected
        signal, noise = energy(expected), energy(difference)
        if not math.isfinite(signal + noise):
            alike = (actual == expected) | (actual.isnan() & expected.isnan())
            difference = difference.masked_fill(alike, 0)
            signal, noise = energy(expected.nan_to_num(0, 0, 0)), energy(difference)
        self.signal += signal
        self.noise += math.inf if math.isnan(noise) else noise
        return difference

    def __add__(self, other: SQNRMeter) -> SQNRMeter:
        return SQNRMeter(self.signal + other.signal, self.noise + other.noise)

    @property
    def sqnr(self) -> float:
        """In decibels."""
        if self.noise <= 0 or not self.signal:
            return -math.inf if self.noise > 0 else math.inf
        return 10 * (math.log10(self.signal) - math.log10(self.noise))


def energy(x: Tensor) -> float:
    return float(x.detach().to(at_least_float32(x.dtype)).square().sum())
