"""How far a result is from the truth, and how far it may be."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_TOLERANCES = {torch.float64: 1e-10, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, over the largest expected magnitude."""
    if actual.shape != expected.shape:
        return math.inf
    finite = expected.isfinite()
    if not finite.all():
        alike = (actual == expected) | (actual.isnan() & expected.isnan())
        return (
            relative_error(actual[finite], expected[finite]) if alike[~finite].all() else math.inf
        )
    if not expected.numel():
        return 0.0
    wide = torch.promote_types(expected.dtype, torch.float32)
    difference = (actual.detach().to(wide) - expected.to(wide)).abs().max()
    error = float(difference) / (float(expected.abs().max()) or 1.0)
    return math.inf if math.isnan(error) else error


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCES.get(dtype, 1e-4)
