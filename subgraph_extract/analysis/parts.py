"""Finds the parts of a tensor that differ in scale, as a detector's boxes and scores do.

An error that is nothing to the large part can be all of the small one, so each is judged apart.
"""

import torch
from torch import Tensor

_GAP = 8
"""Between two parts, the peaks of their channels differ this many times, with none between."""
_LEAST_VALUES = 4
"""With fewer for each channel, a gap may be chance."""


def parts_of(y: Tensor) -> list[Tensor]:
    """A mask that broadcasts for each part, largest first. Empty if the tensor is all one.

    A logit may be near zero by chance. It still varies from sample to sample as the others do.
    """
    parts = parts_by_peaks(y)
    if not parts or y.dim() > 2:
        return parts
    variation = y.detach().float().nan_to_num(0, 0, 0).std(0)
    least, most = torch.stack([variation[part].max() for part in parts]).aminmax()
    return [] if most < least * _GAP / 2 else parts


def parts_by_peaks(y: Tensor) -> list[Tensor]:
    """Those that no one range can serve."""
    if y.dim() < 2 or not y.is_floating_point() or not y.numel():
        return []
    for axis in dict.fromkeys((y.dim() - 1, 1)):
        if y.numel() >= _LEAST_VALUES * y.shape[axis] and (found := _along(y, axis)):
            return [part.view(-1, *[1] * (y.dim() - 1 - axis)) for part in found]
    return []


def split_parts(actual: Tensor, expected: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each part of both, with zeros for the rest."""
    masks = parts_of(expected) if actual.shape == expected.shape else []
    return [(actual.where(x, 0), expected.where(x, 0)) for x in masks] or [(actual, expected)]


def _along(y: Tensor, axis: int) -> list[Tensor]:
    sizes = y.detach().abs().nan_to_num_(0, 0)
    peaks = sizes.amax([other for other in range(y.dim()) if other != axis]).float()
    ordered = peaks[peaks > 0].sort(descending=True).values
    parts, rest = [], torch.ones_like(peaks, dtype=torch.bool)

    def typical(channels: Tensor) -> Tensor:
        """Of the values that are not padding."""
        values = sizes.movedim(axis, -1)[..., channels]
        return values[sizes.movedim(axis, -1).any(-1)].median()

    for below in ordered[1:][ordered[:-1] >= _GAP * ordered[1:]]:
        large, small = rest & (peaks > below), (peaks <= below) & (peaks > 0)
        # Probabilities are large only now and then, and a ReLU's faint channel is mostly zero.
        if typical(large) >= 2 * below and typical(small) > 0:
            parts.append(large)
            rest = rest & ~large
    return [*parts, rest] if parts else []
