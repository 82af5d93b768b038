"""One layer's output error over the calibration data, as a function of its weight and bias."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..modules.block import Block, foldable_steps
from ..support import ranks
from .hessian import Hessian

ROWS_PER_COLUMN, _LEAST_ROWS = 4, 16384
_HELD_ASIDE = 4  # One sample in this many judges the candidates.


class Objective:
    """Works before the quantized layer's batch norm, and weighs each channel by its gain.

    Weights are matrices, and values per channel are (groups, outputs).
    """

    def __init__(self, reference: Block, block: Block, samples: int) -> None:
        self.name, self.op = block.layer.name, block.op
        dtype = torch.promote_types(block.weight.dtype, torch.float32)
        reference_steps, steps = foldable_steps(reference), foldable_steps(block)
        (reference_gain, reference_shift), gain = reference_steps, steps.gain
        ratio, offset = reference_steps.then(steps.inverse())
        offset = offset if block.bias is None else offset - block.bias
        per_channel = torch.stack([ratio, offset, gain.square(), reference_gain, reference_shift])
        per_channel = per_channel.to(dtype).unflatten(1, (self.op.groups, -1))
        self.ratio, self.offset, self.importance, self._gain, self._shift = per_channel
        """The weight alone should give the float layer's result times `ratio`, plus `offset`."""
        self.reference = self.op.matrix((reference.weight * reference.op.spread(ratio)).to(dtype))
        self.current = self.op.matrix(block.weight.data.to(dtype))

        self.fit, self.holdout = Hessian(self.reference), Hessian(self.reference)
        self._quota = math.ceil(max(_LEAST_ROWS, ROWS_PER_COLUMN * self.fit.columns) / samples)
        self._count = self.reference.new_zeros((), dtype=torch.float64)
        self._output_sum = self._count.new_zeros(self.ratio.shape)
        self._patch_sum = self._count.new_zeros(self.reference[:, 0].shape)

    def add(self, x: Tensor, y: Tensor, seed: int, samples: int) -> None:
        """`x` enters the quantized layer, and `y` leaves the float one.

        Means take in every position. The moments take a random share of them.
        """
        x, y = (self.op.batched(tensor.to(self.reference)) for tensor in (x, y))
        flat = y.flatten(2)
        chosen = torch.arange(flat[:, 0].numel())
        self._count += len(chosen)
        self._output_sum += flat.sum((0, 2)).view_as(self.ratio)
        self._patch_sum += self.op.patch_sum(x)
        if len(chosen) > self._quota * samples:
            shuffled = torch.randperm(len(chosen), generator=torch.Generator().manual_seed(seed))
            chosen = shuffled[: self._quota * samples].sort().values
        aside = (chosen // flat.shape[2] + seed) % _HELD_ASIDE == 0
        for moments, part in ((self.fit, chosen[~aside]), (self.holdout, chosen[aside])):
            which, places = torch.unravel_index(part.to(x.device), flat[:, 0].shape)
            rows = self.op.patches(x, y.shape, which, places)
            outputs = flat[which, :, places].unflatten(1, self.ratio.shape)
            wanted = (outputs * self.ratio + self.offset).transpose(0, 1)
            moments.add(rows, wanted - rows @ self.reference.mT, outputs * self._gain + self._shift)

    def close(self) -> None:
        """Add up what all ranks have seen. With too few samples to divide, all are fitted."""
        self.fit.close()
        self.holdout.close()
        ranks.add_up(self._count, self._output_sum, self._patch_sum)
        if not (self.fit.energy + self.holdout.energy + self._output_sum).isfinite().all():
            raise ExtractionError(f"{self.name!r} meets NaN or infinity. Check the data's scale.")
        if not (self.fit.count and self.holdout.count):
            self.fit.absorb(self.holdout)
            self.holdout = self.fit

    def best_shift(self, matrix: Tensor) -> Tensor:
        """What brings each channel's mean error to zero."""
        made = (matrix.double() @ self._patch_sum[..., None])[..., 0]
        shift = (self._output_sum * self.ratio - made) / self._count + self.offset
        return torch.where(self.importance > 0, shift, 0)

    def error(self, matrix: Tensor, shifted: bool) -> float:
        """On the samples held aside."""
        shift = self.best_shift(matrix) if shifted else torch.zeros_like(self.offset)
        errors = self.holdout.error(matrix - self.reference, shift.to(matrix.dtype))
        return float((errors * self.importance).sum())
