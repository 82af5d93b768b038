"""What one layer should compute, and how far a weight and a bias are from that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..analysis.layer_pair import LayerPair, target_of
from ..analysis.positions import fitted
from ..analysis.sqnr import SQNRMeter, energy
from ..errors import ExtractionError
from ..modules.block import foldable_steps
from ..support import ranks
from .gptq import NormalEquations
from .hessian import Blocking, Hessian

ROWS_PER_COLUMN, _LEAST_ROWS = 4, 16384
_GATHERED_ELEMENTS = 2**24


class Example(NamedTuple):
    """One batch at a layer."""

    x: Tensor
    """What enters the quantized layer."""
    y: Tensor | None
    """What the float layer's call gives, if that has the same rows."""
    drift: Tensor | None
    """The error of a shortcut that the output is added to, which the layer can make up for."""
    mask: Tensor | None
    seed: int
    share: float
    """Of all the samples."""


class Objective:
    """Works before the quantized layer's batch norm, and weighs each channel by its gain."""

    def __init__(self, pair: LayerPair, blocking: Blocking) -> None:
        self.pair, self.blocking = pair, blocking
        reference, self.block = pair.blocks()
        self.op, self.target = self.block.op, target_of(reference, self.block)
        self.matrix = self.op.matrix(self.target.weight)
        self.gain, self.shift = (t.to(self.matrix) for t in foldable_steps(self.block))
        self.hessian: Hessian | None = None

    @property
    def bias(self) -> Tensor:
        """The layer's own."""
        bias = self.block.bias
        return torch.zeros_like(self.gain) if bias is None else bias.data.to(self.gain)

    @property
    def rows_per_column(self) -> float:
        assert self.hessian is not None
        return self.hessian.count / self.hessian.columns

    def fit(self, examples: Iterable[Example]) -> bool:
        """Take a random share of the positions. Returns whether any rank had some."""
        op, hessian = self.op, Hessian(self.matrix, self.blocking)
        quota = max(_LEAST_ROWS, ROWS_PER_COLUMN * hessian.columns)
        for example in examples:
            wanted = self._wanted(example)
            places = tuple(wanted.movedim(op.channel_axis, -1).shape[:-1])
            keep = None if self.pair.routed else fitted(example.mask, places, self.pair.time_major)
            chosen = (
                torch.arange(math.prod(places))
                if keep is None
                else keep.cpu().flatten().nonzero()[:, 0]
            )
            if len(chosen) > (count := math.ceil(quota * example.share)):
                order = torch.randperm(
                    len(chosen), generator=torch.Generator().manual_seed(example.seed)
                )
                chosen = chosen[order[:count].sort().values]
            x, wanted = op.batched(example.x.to(self.matrix)), op.batched(wanted)
            flat = wanted.flatten(2)
            for part in chosen.split(_GATHERED_ELEMENTS // (op.taps * op.input_channels) + 1):
                samples, positions = torch.unravel_index(part.to(x.device), flat[:, 0].shape)
                patches = op.patches(x, wanted.shape, samples, positions)
                outputs = (flat[samples, :, positions] - self.bias).unflatten(1, (op.groups, -1))
                hessian.add(patches, outputs.transpose(0, 1) - patches @ self.matrix.mT)
        hessian.close()
        if not hessian.is_finite():
            name = self.block.layer.name
            raise ExtractionError(f"{name!r} meets NaN or infinity. Check the data's scale.")
        self.hessian = hessian
        return hessian.count > 0

    def equations(self, centred: bool) -> NormalEquations:
        assert self.hessian is not None
        pooled = min(0.6, ROWS_PER_COLUMN / self.rows_per_column)
        return NormalEquations(self.matrix, *self.hessian.system(centred), self.blocking, pooled)

    def best_bias(self, matrix: Tensor) -> Tensor:
        """What brings each channel's mean error to zero."""
        assert self.hessian is not None
        shift = self.hessian.mean_error(matrix - self.matrix).flatten()
        return self.bias + torch.where(self.gain != 0, shift, 0)

    def judge(
        self, examples: Callable[[], Iterable[Example]], candidates: list[tuple[Tensor, Tensor]]
    ) -> list[SQNRMeter]:
        """Of each weight matrix and bias, over all ranks' examples."""
        weights = [(self.op.weight(matrix), bias) for matrix, bias in candidates]
        meters = [SQNRMeter() for _ in candidates]
        for example in examples():
            x, wanted = (
                example.x.to(self.matrix),
                self.pair.counted(self._wanted(example), example.mask),
            )
            signal = energy(wanted * self.gain + self.shift)
            for meter, (weight, bias) in zip(meters, weights, strict=True):
                actual = self.pair.counted(self.op(x, weight, bias), example.mask)
                meter.signal += signal
                meter.noise += energy((actual - wanted).mul_(self.gain))
        return [sum(parts, SQNRMeter()) for parts in zip(*ranks.gather(meters), strict=True)]

    def _wanted(self, example: Example) -> Tensor:
        def per_channel(values: Tensor) -> Tensor:
            return values.to(self.matrix).view(-1, *[1] * len(self.op.kernel))

        if example.y is None:
            return self.op(example.x.to(self.matrix), self.target.weight, self.target.bias)
        gain, shift = map(per_channel, self.target.conversion)
        wanted = torch.addcmul(shift, example.y.to(self.matrix), gain)
        if example.drift is None:
            return wanted
        # A channel with a faint gain would need huge weights to make up for anything.
        gain = per_channel(self.gain)
        reach = gain / (gain.square() + (0.1 * self.gain.abs().median()).square()).clamp(min=1e-30)
        return wanted.addcmul_(example.drift.to(self.matrix), reach)
