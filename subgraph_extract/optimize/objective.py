"""What one layer should compute, and how far a weight and a bias are from that."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..analysis.layer_pair import LayerPair, float_layer_for
from ..analysis.positions import fitted
from ..analysis.sqnr import SQNRMeter, energy
from ..errors import ExtractionError
from ..extract.block import foldable_steps
from ..support import ranks
from ..support.devices import widest_float
from .gptq import NormalEquations
from .hessian import Blocking, Hessian

_ROWS_PER_COLUMN, LEAST_ROWS = 4, 16384
_GATHERED_ELEMENTS = 2**24
FEW_ROWS, MANY_ROWS = 2, 12
"""Rows of samples for each of the Hessian's columns."""


class Example(NamedTuple):
    """One batch at one call of a layer."""

    call: str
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


class CallTarget:
    """What one call of the layer should give, before the quantized model's batch norm."""

    def __init__(self, pair: LayerPair) -> None:
        self.pair = pair
        reference, self.block = pair.blocks()
        self.op, self.target = self.block.op, float_layer_for(reference, self.block)
        self.matrix = self.op.matrix(self.target.weight)
        self.gain, self.shift = (t.to(self.matrix) for t in foldable_steps(self.block))
        bias = self.block.bias
        self.bias = torch.zeros_like(self.gain) if bias is None else bias.data.to(self.gain)

    def positions(self, example: Example, y: Tensor, count: int) -> Tensor:
        """At most so many of an output's flat positions that count, in order."""
        places = tuple(y.movedim(self.op.channel_axis, -1).shape[:-1])
        keep = None if self.pair.routed else fitted(example.mask, places, self.pair.time_major)
        chosen = torch.arange(math.prod(places))
        chosen = chosen if keep is None else chosen[keep.cpu().flatten()]
        if len(chosen) <= count:
            return chosen
        order = torch.randperm(len(chosen), generator=torch.Generator().manual_seed(example.seed))
        return chosen[order[:count].sort().values]

    def float_output(self, example: Example) -> Tensor:
        if example.y is None:
            return self.op(example.x.to(self.matrix), self.target.weight, self.target.bias)
        gain, shift = map(self._per_channel, self.target.conversion)
        return torch.addcmul(shift, example.y.to(self.matrix), gain)

    def wanted(self, example: Example) -> Tensor:
        y = self.float_output(example)
        if example.drift is None:
            return y
        return y.addcmul_(example.drift.to(self.matrix), self._per_channel(self.reach))

    @functools.cached_property
    def reach(self) -> Tensor:
        """About 1 / gain. A faint channel would need huge weights to make up for anything."""
        faint = 0.1 * self.gain.abs().median()
        return self.gain / (self.gain.square() + faint.square()).clamp(min=1e-30)

    def _per_channel(self, values: Tensor) -> Tensor:
        return values.to(self.matrix).view(-1, *[1] * len(self.op.kernel))


class Objective:
    """Over all the calls of a layer. Each channel's error is weighed by its batch norm's gain."""

    def __init__(self, pairs: list[LayerPair], blocking: Blocking) -> None:
        self.calls, self.blocking = list(map(CallTarget, pairs)), blocking
        first = self.calls[0]
        self.block, self.op, self.target = first.block, first.op, first.target
        self.matrix, self.bias = first.matrix, first.bias
        self.gain = torch.stack([call.gain for call in self.calls]).abs().amax(0)
        self.hessian: Hessian | None = None
        self._sums = self.gain.new_zeros(2, len(self.gain), dtype=widest_float(self.gain.device))
        """Of the float layer's outputs, and of their squares, at the Hessian's positions."""

    @property
    def rows_per_column(self) -> float:
        assert self.hessian is not None
        return self.hessian.count / self.hessian.columns

    def fit(self, examples: Iterable[Example]) -> bool:
        """Take a random share of the positions. Returns whether any rank had some."""
        hessian = Hessian(self.matrix, self.blocking)
        quota = max(LEAST_ROWS, _ROWS_PER_COLUMN * hessian.columns)
        for example in examples:
            call = self._call_of(example)
            op, own = call.op, call.float_output(example)
            chosen = call.positions(example, own, math.ceil(quota * example.share))
            x, own = op.batched(example.x.to(self.matrix)), op.batched(own)
            drift = None if example.drift is None else op.batched(example.drift).flatten(2)
            flat = own.flatten(2)
            for part in chosen.split(_GATHERED_ELEMENTS // (op.taps * op.input_channels) + 1):
                samples, positions = torch.unravel_index(part.to(x.device), flat[:, 0].shape)
                patches = op.patches(x, own.shape, samples, positions)
                outputs = flat[samples, :, positions] - call.bias
                wide = outputs.to(self._sums.dtype)
                self._sums += torch.stack([wide.sum(0), wide.square().sum(0)])
                if drift is not None:
                    outputs.addcmul_(drift[samples, :, positions].to(outputs), call.reach)
                outputs = outputs.unflatten(1, (op.groups, -1)).transpose(0, 1)
                hessian.add(patches, outputs - patches @ self.matrix.mT)
        ranks.add_up(self._sums)
        hessian.close()
        if not hessian.is_finite():
            name = self.block.layer.name
            raise ExtractionError(f"{name!r} meets NaN or infinity. Check the data's scale.")
        self.hessian = hessian
        return hessian.count > 0

    def equations(self, centred: bool) -> NormalEquations:
        assert self.hessian is not None
        pooled = min(0.6, _ROWS_PER_COLUMN / self.rows_per_column)
        return NormalEquations(self.matrix, *self.hessian.system(centred), self.blocking, pooled)

    def best_bias(self, matrix: Tensor) -> Tensor:
        """What brings each channel's mean error to zero."""
        assert self.hessian is not None
        shift = self.hessian.mean_error(matrix - self.matrix).flatten()
        return self.bias + torch.where(self.gain != 0, shift, 0)

    def gains_for_spread(self, matrix: Tensor, centred: bool) -> Tensor:
        """With which each channel's outputs vary as much as the float layer's."""
        assert self.hessian is not None
        total, squares = self._sums
        wanted = squares - total.square() / self.hessian.count if centred else squares
        return (wanted / self.hessian.output_energy(matrix, centred)).sqrt().to(matrix)

    def gains_for_peak(self, matrix: Tensor) -> Tensor:
        """With which each channel answers the input that it matches best as the float one does."""
        return (self.matrix.square().sum(2) / (self.matrix * matrix).sum(2)).flatten()

    def judge(
        self, examples: Callable[[], Iterable[Example]], candidates: list[tuple[Tensor, Tensor]]
    ) -> list[SQNRMeter]:
        """Of each weight matrix and bias, over all ranks' examples."""
        weights = {id(matrix): self.op.weight(matrix) for matrix, _ in candidates}
        meters = [SQNRMeter() for _ in candidates]
        for example in examples():
            x, mask, call = example.x.to(self.matrix), example.mask, self._call_of(example)
            wanted = call.pair.counted(call.wanted(example), mask)
            signal, offset = energy(wanted * call.gain + call.shift), call.bias - self.bias
            errors = {
                key: call.pair.counted(call.op(x, weight), mask) - wanted
                for key, weight in weights.items()
            }
            for meter, (matrix, bias) in zip(meters, candidates, strict=True):
                meter.signal += signal
                meter.noise += energy((errors[id(matrix)] + (bias + offset)).mul_(call.gain))
        return [sum(parts, SQNRMeter()) for parts in zip(*ranks.gather(meters), strict=True)]

    def _call_of(self, example: Example) -> CallTarget:
        """Another route may call the layer more often."""
        return next((x for x in self.calls if x.block.layer.name == example.call), self.calls[0])
