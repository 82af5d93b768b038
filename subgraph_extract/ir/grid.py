"""The integer grid that a quantizer puts a tensor on."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..released import Versioned
from ..support.devices import at_least_float32
from .fake_quant import spread_over
from .rounding import skips_integers, snapped

_SLACK = 1e-3
"""How many steps from an integer the rounding errors of float32 can put a value on the grid."""
_ROUNDINGS = 5
"""In a narrow type, NNCF rounds both ends, their distance, the step and then the value."""
SAFE_PEAK = 64
"""Without VNNI, x86's integer kernels saturate on weights whose integers are larger."""


@dataclass(frozen=True, eq=False)
class Grid(Versioned):
    """Values are `(integer - zero_point) * scale`, with integers from `qmin` to `qmax`.

    `scale` and `zero_point` have one entry for each index along `axis`, or are 0-d when `axis`
    is `None`. With a `group_size` they have the tensor's shape, but for one entry for each group
    along `axis`, as in ONNX's blocked quantization.
    """

    scale: Tensor
    zero_point: Tensor
    qmin: int
    qmax: int
    axis: int | None
    stored: Tensor | None = field(default=None, repr=False)
    """A weight's integers, in the smallest type that holds them."""
    eps: float = field(default=0.0, repr=False)
    """The precision in which the source multiplies by the scale."""
    group_size: int | None = None
    source_inputs: Any = field(default=None, repr=False)
    """The shapes of the source's inputs, with which `write_back` runs it."""

    @property
    def bits(self) -> int:
        return (self.qmax - self.qmin).bit_length()

    def integers(self) -> Tensor:
        """The weight's integers, in the weight's shape."""
        if self.stored is None:
            raise ExtractionError(
                "This grid holds no integers: it is an activation's, or a new one. Use snap(x)."
            )
        return self.stored.to(torch.int32, copy=True)

    def snap(self, values: Tensor) -> Tensor:
        """The nearest values on the grid. Gradients pass straight through, inside its range."""
        scale, zero = self.broadcast(values)
        result = snapped(values, scale, self.qmin - zero, self.qmax - zero)
        return result.to(product_type(self, result.dtype)).to(values.dtype)

    def broadcast(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Scale and zero point as floats that broadcast against `like`."""
        dtype = at_least_float32(like.dtype)
        scale, zero = (
            spread(self, t.to(like.device, dtype), like) for t in (self.scale, self.zero_point)
        )
        return scale, zero

    def replace(
        self, *, scale: Any = None, zero_point: Any = None, bits: int | None = None
    ) -> Grid:
        """A new grid. `bits` alone keeps the range of values."""
        grid = self if bits is None else _with_bits(self, bits)
        scale = grid.scale if scale is None else _like(grid.scale, scale, "scale")
        zero = (
            grid.zero_point if zero_point is None else _like(grid.scale, zero_point, "zero_point")
        )
        if not (scale.isfinite() & (scale != 0)).all():
            raise ExtractionError("Every scale must be finite, and not zero.")
        in_range = (zero == zero.float().round()) & (zero >= grid.qmin) & (zero <= grid.qmax)
        if zero_point is not None and not in_range.all():
            raise ExtractionError(
                f"Every zero point must be a whole number from {grid.qmin} to {grid.qmax}."
            )
        zero = zero.to(torch.int32, copy=True)
        return dataclasses.replace(grid, scale=scale.clone(), zero_point=zero, stored=None)


def spread(grid: Grid, values: Tensor, like: Tensor) -> Tensor:
    """One value for each of the grid's scales, shaped to broadcast against `like`."""
    return spread_over(values, grid.axis, grid.group_size, like)


def per_scale(grid: Grid, values: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
    """Reduce the values that share a scale, with a call such as `torch.sum`."""
    if grid.axis is None:
        return reduce(values.flatten(), 0)
    if grid.group_size is None:
        return reduce(values.movedim(grid.axis, 0).reshape(len(grid.scale), -1), 1)
    return reduce(values.unflatten(grid.axis, (-1, grid.group_size)), grid.axis + 1)


def product_type(grid: Grid, otherwise: torch.dtype = torch.float32) -> torch.dtype:
    """The type in which the source keeps its scales and multiplies by them, if that is narrow."""
    narrow = (torch.float16, torch.bfloat16)
    return next((dtype for dtype in narrow if torch.finfo(dtype).eps == grid.eps), otherwise)


def storage_type(grid: Grid) -> torch.dtype:
    """The smallest integer type that holds the grid's range."""
    types = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    return next(
        t for t in types if torch.iinfo(t).min <= grid.qmin <= grid.qmax <= torch.iinfo(t).max
    )


def dequantized(grid: Grid) -> Tensor:
    """The values of a weight's integers, before any rounding to a narrow type."""
    integers = grid.integers()
    scale, zero = grid.broadcast(integers)
    return (integers - zero) * scale


def fits(grid: Grid, shape: tuple[int, ...]) -> bool:
    if grid.axis is None:
        return True
    if grid.group_size is None:
        return grid.axis < len(shape) and len(grid.scale) == shape[grid.axis]
    sizes = [
        n * (grid.group_size if axis == grid.axis else 1) for axis, n in enumerate(grid.scale.shape)
    ]
    return tuple(sizes) == tuple(shape)


def range_of(grid: Grid) -> tuple[float, float]:
    """The least and the greatest value on any of its scales."""
    ends = torch.stack([(x - grid.zero_point) * grid.scale for x in (grid.qmin, grid.qmax)])
    return float(ends.min()), float(ends.max())


def clipped(grid: Grid, x: Tensor, below: bool = True, above: bool = True) -> Tensor:
    """To the grid's range, without rounding."""
    scale, zero = grid.broadcast(x)
    ends = [((end - zero) * scale).to(x.dtype) for end in (grid.qmin, grid.qmax)]
    return x.clamp(torch.minimum(*ends) if below else None, torch.maximum(*ends) if above else None)


def is_signed_symmetric(grid: Grid) -> bool:
    return grid.qmin < 0 and not grid.zero_point.any()


def peak_integer(grid: Grid) -> int:
    """The largest magnitude among a weight's integers."""
    return int(grid.integers().abs().max())


def is_same(first: Grid, second: Grid) -> bool:
    """To within the precision in which scales are stored."""
    layouts = [(g.qmin, g.qmax, g.axis, g.group_size, g.scale.shape) for g in (first, second)]
    if layouts[0] != layouts[1] or not torch.equal(first.zero_point.cpu(), second.zero_point.cpu()):
        return False
    limit = max(first.eps, second.eps, 4e-6)
    return torch.allclose(first.scale.cpu().float(), second.scale.cpu().float(), limit, 0)


def with_integers(grid: Grid, weight: Tensor) -> Grid | None:
    """`grid` with the integers of `weight`, or `None` if the weight does not lie on it."""
    if not weight.numel() or not fits(grid, weight.shape):
        return None
    eps = max(grid.eps, torch.finfo(weight.dtype).eps)
    precise = eps * (grid.qmax - grid.qmin) < _SLACK
    integers = _integers_in_float32(grid, weight) if precise else _integers_to(eps, grid, weight)
    if integers is None:
        return None
    return dataclasses.replace(grid, stored=integers.to(storage_type(grid)))


def _integers_in_float32(grid: Grid, weight: Tensor) -> Tensor | None:
    scale, zero = grid.broadcast(weight)
    # Counted from half a step below the range, so that truncation rounds. That saves a buffer.
    steps = (weight.detach().to(scale.dtype) / scale).add_(zero - grid.qmin + 0.5)
    low, high = steps.aminmax()
    if not (low > 0 and high < grid.qmax - grid.qmin + 1):
        return None
    counts = steps.to(torch.int16 if grid.bits < 16 else torch.int64)
    low, high = steps.frac_().aminmax()
    return counts.add_(grid.qmin) if max(0.5 - low, high - 0.5) <= _SLACK else None


def _integers_to(eps: float, grid: Grid, weight: Tensor) -> Tensor | None:
    """A narrow type blurs each value in proportion to its size, so small ones still tell."""
    scale, zero = grid.broadcast(weight)
    steps = weight.detach().to(scale.dtype) / scale
    nearest = steps.round().clamp(grid.qmin - zero, grid.qmax - zero)
    blur = nearest.abs().mul_(_ROUNDINGS * eps / 2).add_(_SLACK)
    if not ((steps - nearest).abs_() <= blur).all():
        return None
    integers = nearest.to(torch.int64 if grid.bits > 16 else torch.int32) + zero.int()
    is_ambiguous = skips_integers(eps, 2**grid.bits)
    if not is_ambiguous or grid.stored is None or grid.stored.shape != weight.shape:
        return integers
    # Neighbouring integers can have one value. Those that still give it stay as they are.
    unchanged = dequantized(grid).to(weight.device, product_type(grid)).to(weight.dtype) == weight
    return torch.where(unchanged, grid.stored.to(weight.device), integers)


def scaled(grid: Grid, gain: Tensor) -> Grid | None:
    """The grid of a weight that was multiplied by `gain`, without requantizing it.

    Scales become positive: a negative one mirrors its integers, and a zero gain sets them to the
    zero point. `None` when the new scale would vary in a way that no grid can.
    """
    integers = grid.integers()
    scale, zero = grid.broadcast(integers)
    product = (scale * gain.to(integers.device)).to(scale.dtype)
    steps = (integers - zero) * product.sign()
    if (steps + zero).min() < grid.qmin or (steps + zero).max() > grid.qmax:
        zero = torch.where(product < 0, grid.qmin + grid.qmax - zero, zero)
    stored = (steps + zero).to(storage_type(grid))
    scale = torch.where(product == 0, scale.abs(), product.abs())
    if grid.group_size is None:
        result = make_grid(scale, zero, grid.qmin, grid.qmax, integers.dim())
        return result and dataclasses.replace(result, stored=stored)
    assert grid.axis is not None
    scale, zero = (t.unflatten(grid.axis, (-1, grid.group_size)) for t in (scale, zero))
    if (scale != scale.narrow(grid.axis + 1, 0, 1)).any():
        return None
    scale, zero = (t.select(grid.axis + 1, 0).contiguous() for t in (scale, zero))
    return dataclasses.replace(grid, scale=scale, zero_point=zero.int(), stored=stored, eps=0.0)


def make_grid(scale: Tensor, zero: Tensor, qmin: int, qmax: int, rank: int | None) -> Grid | None:
    """A grid from parameters shaped to broadcast against a tensor of that rank.

    `None` when they vary along two axes.
    """
    scale, zero = torch.broadcast_tensors(scale, zero.to(scale.device))
    axes = [axis for axis, size in enumerate(scale.shape) if size > 1]
    if len(axes) > 1:
        return None
    axis = axes[0] + (rank or scale.dim()) - scale.dim() if axes else None
    shape = (-1,) if axes else ()
    scale = scale.to(at_least_float32(scale.dtype), copy=True).reshape(shape)
    return Grid(scale, zero.reshape(shape).to(torch.int32, copy=True), int(qmin), int(qmax), axis)


def on_device(grid: Grid, device: torch.device) -> Grid:
    if grid.scale.device == device:
        return grid
    stored = None if grid.stored is None else grid.stored.to(device)
    scale, zero = grid.scale.to(device), grid.zero_point.to(device)
    return dataclasses.replace(grid, scale=scale, zero_point=zero, stored=stored)


def _with_bits(grid: Grid, bits: int) -> Grid:
    if not isinstance(bits, int) or not 2 <= bits <= 16:
        raise ExtractionError(f"bits must be a whole number from 2 to 16, not {bits!r}.")
    qmin, qmax = 0, 2**bits - 1
    if grid.qmin < 0:
        qmax = 2 ** (bits - 1) - 1
        qmin = -qmax if grid.qmin == -grid.qmax else -qmax - 1
    if not grid.zero_point.any():  # The highest value stays, as it does in NNCF.
        return dataclasses.replace(
            grid, scale=grid.scale * (grid.qmax / qmax), qmin=qmin, qmax=qmax
        )
    finer = (qmax - qmin) / (grid.qmax - grid.qmin)
    zero = ((grid.zero_point - grid.qmin) * finer).round() + qmin
    return dataclasses.replace(
        grid, scale=grid.scale / finer, zero_point=zero, qmin=qmin, qmax=qmax
    )


def _like(scale: Tensor, given: Any, name: str) -> Tensor:
    values = torch.as_tensor(given).detach().to(scale)
    if values.numel() == 1:
        return values.reshape(()).expand_as(scale)
    if values.squeeze().shape != scale.squeeze().shape:
        raise ExtractionError(
            f"{name} must be one number, or of shape {tuple(scale.shape)}; "
            f"got {tuple(values.shape)}."
        )
    return values.reshape(scale.shape)
