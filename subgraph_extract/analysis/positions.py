"""Which positions of a batch count. Padding does not."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtractionError

MaskFunction = Callable[[Any], Any] | None


def mask_of(batch: Any, function: MaskFunction) -> Tensor | None:
    """True where a position counts, or `None` if all do."""
    if function is None:
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if not isinstance(mask, Tensor) or mask.dim() != 2 or (mask.float() < 0).any():
            return None
    elif (mask := function(batch)) is None:
        return None
    elif not isinstance(mask, Tensor) or not mask.dim() or ((mask != 0) & (mask != 1)).any():
        raise ExtractionError(
            "mask must give, for a batch, a tensor of shape (samples, *positions) that is true or "
            "1 where a position counts, and false or 0 elsewhere."
        )
    return None if mask.all() else mask.bool()


def fitted(mask: Tensor | None, places: tuple[int, ...], time_major: bool = False) -> Tensor | None:
    """The mask for a tensor that has this shape without its channels, if it is about that."""
    if mask is None:
        return None
    mask = mask.mT if time_major and mask.dim() == 2 else mask
    if places[: mask.dim()] == mask.shape:
        return mask.reshape(*mask.shape, *[1] * (len(places) - mask.dim())).expand(places)
    if mask.dim() == 2 and places == mask.shape[::-1]:
        return mask.mT
    if mask.dim() == 2 and len(places) == 3 and (places[0], places[2]) == mask.shape:
        return mask[:, None].expand(places)  # Attention's heads come between.
    return mask.flatten() if places == (math.prod(mask.shape),) else None


def counted(
    x: Tensor, mask: Tensor | None, channel_axis: int = -1, time_major: bool = False
) -> Tensor:
    """The positions that count, as (positions, channels)."""
    x = torch.atleast_1d(x).movedim(channel_axis, -1)
    keep = fitted(mask, tuple(x.shape[:-1]), time_major)
    return x.reshape(-1, x.shape[-1]) if keep is None else x[keep.to(x.device)]
