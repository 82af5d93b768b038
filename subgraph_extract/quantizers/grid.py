"""The integer grid that a quantizer puts a tensor on."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..graph.fake_quant import along
from ..released import Versioned


@dataclass(frozen=True, eq=False)
class Grid(Versioned):
    """Values are `(integer - zero_point) * scale`, with integers from `qmin` to `qmax`.

    `scale` and `zero_point` have one entry for each index along `axis`, or are 0-d when `axis`
    is `None`.
    """

    scale: Tensor
    zero_point: Tensor
    qmin: int
    qmax: int
    axis: int | None
    stored: Tensor | None = field(default=None, repr=False)
    eps: float = field(default=0.0, repr=False)
    """The precision in which the source multiplies by the scale."""

    @property
    def bits(self) -> int:
        return (self.qmax - self.qmin).bit_length()

    def integers(self) -> Tensor:
        """The weight's integers, in the weight's shape."""
        if self.stored is None:
            raise ExtractionError("An activation's grid holds no integers. Use snap(x).")
        return self.stored.to(torch.int32, copy=True)

    def snap(self, values: Tensor) -> Tensor:
        """The nearest values on the grid. Gradients pass straight through, inside its range."""
        scale, zero = self.broadcast(values)
        steps = (values / scale).clamp(self.qmin - zero, self.qmax - zero)
        return ((steps.detach().round() + (steps - steps.detach())) * scale).to(values.dtype)

    def broadcast(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Scale and zero point as floats that broadcast against `like`."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        scale, zero = (along(t, self.axis, like).to(dtype) for t in (self.scale, self.zero_point))
        return scale, zero

    def slack(self, dtype: torch.dtype) -> float:
        """How many steps from an integer rounding errors can put a value that is on the grid."""
        return max(1e-3, max(self.eps, torch.finfo(dtype).eps) * (self.qmax - self.qmin))


def with_integers(grid: Grid, weight: Tensor) -> Grid | None:
    """`grid` with the integers of `weight`, or `None` if the weight does not lie on it."""
    if not weight.numel() or (grid.axis is not None and len(grid.scale) != weight.shape[grid.axis]):
        return None
    scale, zero = grid.broadcast(weight)
    # Counted from half a step below the range, so that truncation rounds. That saves a buffer.
    steps = (weight.detach().to(scale.dtype) / scale).add_(zero - grid.qmin + 0.5)
    low, high = steps.aminmax()
    if not (low > 0 and high < grid.qmax - grid.qmin + 1):
        return None
    counts = steps.to(torch.int16 if grid.bits < 16 else torch.int64)
    low, high = steps.frac_().aminmax()
    if max(0.5 - low, high - 0.5) > grid.slack(weight.dtype):
        return None
    return dataclasses.replace(grid, stored=counts.add_(grid.qmin).to(storage_type(grid)))


def storage_type(grid: Grid) -> torch.dtype:
    """The smallest integer type that holds the grid's range."""
    types = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    return next(
        t for t in types if torch.iinfo(t).min <= grid.qmin <= grid.qmax <= torch.iinfo(t).max
    )


def make_grid(scale: Tensor, zero: Tensor, qmin: int, qmax: int, rank: int | None) -> Grid | None:
    """A grid from parameters shaped to broadcast against a tensor of that rank.

    `None` when they vary along two axes, as in group-wise quantization.
    """
    scale, zero = torch.broadcast_tensors(scale, zero.to(scale.device))
    axes = [axis for axis, size in enumerate(scale.shape) if size > 1]
    if len(axes) > 1 or not (scale.isfinite() & (scale != 0) & (zero == zero.round())).all():
        return None
    axis = axes[0] + (rank or scale.dim()) - scale.dim() if axes else None
    shape = (-1,) if axes else ()
    scale = scale.to(torch.promote_types(scale.dtype, torch.float32), copy=True)
    return Grid(
        scale.reshape(shape),
        zero.reshape(shape).to(torch.int32, copy=True),
        int(qmin),
        int(qmax),
        axis,
    )


def scaled(grid: Grid, gain: Tensor) -> Grid | None:
    """The grid of a weight that was multiplied by `gain`, without requantizing it.

    Scales stay positive: a negative gain mirrors its channel's integers, and a zero gain sets
    them to the zero point. `None` when the new scale would vary along two axes.
    """
    integers = grid.integers()
    gain = gain.to(integers.device)
    scale, zero = grid.broadcast(integers)
    product = (scale * gain).to(scale.dtype)
    steps = (integers - zero) * product.sign()
    if (steps + zero).min() < grid.qmin or (steps + zero).max() > grid.qmax:
        zero = torch.where(product < 0, grid.qmin + grid.qmax - zero, zero)
    scale = torch.where(product == 0, scale.abs(), product.abs())
    result = make_grid(scale, zero, grid.qmin, grid.qmax, integers.dim())
    return result and dataclasses.replace(result, stored=(steps + zero).to(storage_type(grid)))


def on_device(grid: Grid, device: torch.device) -> Grid:
    if grid.scale.device == device:
        return grid
    stored = None if grid.stored is None else grid.stored.to(device)
    scale, zero = grid.scale.to(device), grid.zero_point.to(device)
    return dataclasses.replace(grid, scale=scale, zero_point=zero, stored=stored)
