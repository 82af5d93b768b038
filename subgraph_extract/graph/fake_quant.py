"""Known quantizers as plain torch calls, so that a region runs without the toolkit."""

from __future__ import annotations

import torch
from torch import Tensor


def along(values: Tensor | float, axis: int | None, like: Tensor) -> Tensor:
    """Shape one value per channel, or one in all, to broadcast against `like`."""
    values = torch.as_tensor(values, device=like.device)
    if axis is None:
        return values.reshape(())
    return values.reshape(-1, *[1] * (like.dim() - 1 - axis % like.dim()))


def quantize(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    qmin: int,
    qmax: int,
    dtype: torch.dtype,
    axis: int | None = None,
) -> Tensor:
    """PT2E's `quantize_per_tensor` and `quantize_per_channel`."""
    steps = torch.round(input.float() * along(1.0 / scale, axis, input))
    return (steps + along(zero_point, axis, input)).clamp(qmin, qmax).to(dtype)


def dequantize(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int | None,
    qmin: int,
    qmax: int,
    dtype: torch.dtype,
    axis: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """PT2E's `dequantize_per_tensor` and `dequantize_per_channel`."""
    steps = input.float() if zero_point is None else input.float() - along(zero_point, axis, input)
    return (steps * along(scale, axis, input)).to(out_dtype or torch.float32)


def symmetric_quantize(
    input: Tensor, levels: int, level_low: int, level_high: int, scale: Tensor, eps: float
) -> Tensor:
    """NNCF's symmetric fake-quantizer."""
    high = scale.abs() + eps
    low, span = symmetric_range(high.detach().to(input.dtype), level_low, level_high)
    return _fake_quantize(input, low, span, levels, level_low / level_high, high, None)


def asymmetric_quantize(
    input: Tensor,
    levels: int,
    level_low: int,
    level_high: int,
    input_low: Tensor,
    input_range: Tensor,
    eps: float,
) -> Tensor:
    """NNCF's asymmetric fake-quantizer."""
    width = input_range.abs() + eps
    low, span = asymmetric_range(input_low.detach(), width.detach(), levels)
    low, span = low.to(input.dtype), span.to(input.dtype)
    return _fake_quantize(input, low, span, levels, level_low / level_high, width, input_low)


def symmetric_range(high: Tensor, level_low: int, level_high: int) -> tuple[Tensor, Tensor]:
    """The lowest level's value, and the distance from it to the highest."""
    low = high * (level_low / level_high)
    return low, high - low


def asymmetric_range(low: Tensor, span: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """As `symmetric_range`, with one end moved so that zero falls on a level."""
    low, high = low.clamp(max=0), (span + low).clamp(min=0)
    top = levels - 1
    zero = torch.round(-low * (top / (high - low)))
    moved_low = torch.where(zero < top, zero / (zero - top) * high, low)
    moved_high = torch.where(zero > 0, (zero - top) / zero * low, high)
    move_low = high - moved_low > moved_high - low
    low = torch.where(move_low, moved_low, low)
    return low, torch.where(move_low, high, moved_high) - low


def _fake_quantize(
    x: Tensor,
    low: Tensor,
    span: Tensor,
    levels: int,
    slope_below: float,
    learned_span: Tensor,
    learned_low: Tensor | None,
) -> Tensor:
    density, high = torch.full_like(span, levels - 1) / span, low + span
    steps = torch.maximum(torch.minimum(x.detach(), high), low).sub_(low).mul_(density)
    y = steps.sub_(torch.round(-low * density)).round_().div_(density)
    learned = [x, learned_span] if learned_low is None else [x, learned_span, learned_low]
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in learned)):
        return y
    # A linear stand-in that adds nothing to the value and has the gradient that NNCF defines.
    below, above = x < low, x > high
    slope = torch.where(above, 1.0, torch.where(below, slope_below, (y - x.detach()) / span))
    linear = x * ~(below | above) + learned_span * slope
    if learned_low is not None:
        linear = linear + learned_low * (below | above)
    return y + (linear - linear.detach()).to(y.dtype)
