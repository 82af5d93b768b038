"""How far a result is from the truth, and how far it may be."""

import math

import torch
from torch import Tensor

from .devices import at_least_float32

_TOLERANCES = {torch.float64: 1e-10, torch.float16: 5e-3, torch.bfloat16: 4e-2}
TIES_TOLERANCE = 10 ** (-35 / 20)
"""A value on a rounding tie moves by a whole step, and that spreads. 35 dB allows for it."""


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, over the largest expected magnitude."""
    if actual.shape != expected.shape:
        return math.inf
    if not expected.sum().isfinite() and not (finite := expected.isfinite()).all():
        alike = (actual == expected) | (actual.isnan() & expected.isnan())
        return (
            relative_error(actual[finite], expected[finite]) if alike[~finite].all() else math.inf
        )
    if not expected.numel():
        return 0.0
    wide = at_least_float32(expected.dtype)
    difference = (actual.detach().to(wide) - expected.to(wide)).abs().max()
    error = float(difference) / (float(expected.to(wide).abs().max()) or 1.0)
    return math.inf if math.isnan(error) else error


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCES.get(dtype, 1e-4)


def is_close(actual: Tensor, expected: Tensor, rounds: bool = False) -> bool:
    """With `rounds`, a quantizer lay on the way, and may have rounded ties otherwise."""
    limit = max(tolerance(actual.dtype), tolerance(expected.dtype))
    if relative_error(actual, expected) <= limit:
        return True
    return rounds and rms_error(actual, expected) <= TIES_TOLERANCE


def is_identical(first: Tensor, second: Tensor) -> bool:
    """NaN equals NaN here."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    first, second = first.to_dense(), second.to_dense()
    if first.equal(second):
        return True
    return first.is_floating_point() and first.allclose(second, rtol=0, atol=0, equal_nan=True)


def rms_error(actual: Tensor, expected: Tensor) -> float:
    """The root mean square of the difference, over that of what was expected."""
    if actual.shape != expected.shape:
        return math.inf
    compared = actual != expected
    noise = (actual[compared].float() - expected[compared].float()).norm()
    error = float(noise) / (float(expected.float().nan_to_num(0, 0, 0).norm()) or 1.0)
    return math.inf if math.isnan(error) else error
