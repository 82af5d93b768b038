"""Why a quantizer's error is as large as it is, and the call that mends it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ir.grid import Grid
from .sqnr import energy

_MOST = 0.5
"""The share of the error that makes a cause the main one."""
_WASTED = 4
"""A range this many times wider than the values need wastes two bits."""


class Diagnosis(NamedTuple):
    cause: str
    remedy: str


def diagnose_activation(name: str, grid: Grid | None, x: Tensor, error: Tensor) -> Diagnosis:
    ranges = 'calibrate(..., steps=["ranges"])'
    if grid is not None and _clipped_share(grid, x, error) > _MOST:
        return Diagnosis("clipping", ranges)
    if grid is not None and _is_too_wide(grid, x):
        return Diagnosis("rounding: its range is far too wide", ranges)
    channels = _by_channel(x, 1 if x.dim() > 3 else -1)
    if (grid is None or grid.axis is None) and _has_outliers(channels):
        smooth = "nncf.quantize(..., model_type=ModelType.TRANSFORMER), which runs SmoothQuant"
        return Diagnosis("a few outlier channels", f"{ranges}, or {smooth}")
    if _mean_share(_by_channel(error, 1 if x.dim() > 3 else -1)) > _MOST:
        return Diagnosis("a shifted mean", 'calibrate(..., steps=["ranges", "bias"])')
    if grid is None:
        return Diagnosis("rounding", "more bits for it, in its toolkit's configuration")
    return Diagnosis("rounding", f"{ranges}, or {_more_bits(name, grid)}")


def diagnose_weight(
    grid: Grid | None, weight: Tensor, change: Tensor, output_error: Tensor, axis: int
) -> Diagnosis:
    """`output_error` is that of the weight's layer, as (positions, channels)."""
    if grid is None:
        return Diagnosis("rounding", 'calibrate(..., steps=["bias"]), or more bits in its toolkit')
    scales = 'calibrate(..., steps=["scales", "rounding", "bias"])'
    if _clipped_share(grid, weight, change) > _MOST:
        return Diagnosis("clipping", scales)
    if _is_too_wide(grid, weight):
        return Diagnosis("rounding: its range is far too wide", scales)
    if grid.axis is None and _has_outliers(_by_channel(weight, axis)):
        return Diagnosis("a few outlier channels", f"{scales}, or a scale for each channel")
    if _mean_share(output_error) > _MOST:
        return Diagnosis("a shifted mean", 'calibrate(..., steps=["bias"])')
    return Diagnosis("rounding", f"{scales}, or allocate_bits")


def diagnose_constant(name: str, grid: Grid | None) -> Diagnosis:
    """Of a bias or an embedding."""
    return Diagnosis("rounding", _more_bits(name, grid) if grid else "more bits in its toolkit")


def _more_bits(name: str, grid: Grid) -> str:
    return f"write_back(model, {{{name!r}: grid.replace(bits={min(2 * grid.bits, 16)})}})"


def _by_channel(x: Tensor, axis: int) -> Tensor:
    x = torch.atleast_2d(x).movedim(axis, -1)
    return x.reshape(-1, x.shape[-1]).float()


def _clipped_share(grid: Grid, x: Tensor, error: Tensor) -> float:
    scale, zero = grid.broadcast(x)
    steps = x / scale + zero
    outside = (steps < grid.qmin - 0.5) | (steps > grid.qmax + 0.5)
    return energy(error * outside) / (energy(error) or 1.0)


def _is_too_wide(grid: Grid, x: Tensor) -> bool:
    scale, zero = grid.broadcast(x)
    reach = torch.maximum(grid.qmax - zero, zero - grid.qmin) * scale.abs()
    return bool((x.abs() / reach).max() < 1 / _WASTED)


def _has_outliers(channels: Tensor) -> bool:
    """Whether all but a tenth of the channels would do with a far narrower range."""
    peaks = channels.abs().amax(0).sort().values
    return len(peaks) >= 4 and bool(peaks[-1] > _WASTED * peaks[-2 - len(peaks) // 10])


def _mean_share(errors: Tensor) -> float:
    if len(errors) < 8:
        return 0.0
    return len(errors) * energy(errors.float().mean(0)) / (energy(errors) or 1.0)
