"""Known quantizers as plain torch calls, so that a region runs without the toolkit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from ..support.devices import at_least_float32
from .rounding import nearest, snapped, steps_of

TOKEN_PEAK = 127
"""The integer that a token's largest magnitude gets from `token_quantize`."""


def along(values: Tensor | float, axis: int | None, like: Tensor) -> Tensor:
    """Shape one value per channel, or one in all, to broadcast against `like`."""
    if not isinstance(values, Tensor):  # A fill can be captured in a CUDA graph; a copy cannot.
        return torch.full((), values, device=like.device)
    values = values.to(like.device)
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
    steps = nearest(input.float() * along(1.0 / scale, axis, input))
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


def signed_scale_quantize(
    input: Tensor, levels: int, level_low: int, level_high: int, scale: Tensor, eps: float
) -> Tensor:
    """NNCF's symmetric fake-quantizer for FQ_LORA. A negative scale mirrors its range."""
    low, span = signed_scale_range(scale.detach(), level_low, level_high, eps)
    return _fake_quantize(input, low, span, levels, level_low / level_high, scale.abs(), None)


def dynamic_quantize(
    input: Tensor, symmetric: bool, per_token: bool, bits: int = 8, floor: float = 2**-23
) -> Tensor:
    """torchao's signed activations, whose range is that of each token or of the whole tensor."""
    axes, qmin, qmax = (-1,) if per_token else (), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    low, high = input.amin(axes, True).clamp(max=0), input.amax(axes, True).clamp(min=0)
    span = qmax - qmin
    scale = torch.maximum(-low, high) / (span / 2) if symmetric else (high - low) / span
    scale = scale.clamp(min=floor)
    zero = 0 if symmetric else (qmin - nearest(low / scale)).clamp(qmin, qmax)
    steps = steps_of(input.detach(), scale.float(), qmin - zero, qmax - zero, by_reciprocal=True)
    return (steps * scale).to(input.dtype).detach() + (input - input.detach())


def dequantize_blocks(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    qmin: int,
    qmax: int,
    block_size: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    """torchao's integers, which have a scale for each block."""
    blocks, scale, zero = in_blocks(input.to(dtype), scale, zero_point, block_size)
    return ((blocks - zero.to(dtype)) * scale).reshape(input.shape).to(dtype)


def dequantized_copy(input: Tensor, origin: str) -> Tensor:
    """Marks the values of a weight that its model stores in a format that we do not know."""
    return input


def in_blocks(
    tensor: Tensor, scale: Tensor, zero: Tensor | None, block_size: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The tensor with two axes for each of its own, and parameters that broadcast against that."""
    pairs = [(length // size, size) for length, size in zip(tensor.shape, block_size, strict=True)]
    shape = [n for count, _ in pairs for n in (count, 1)]
    zero = scale.new_zeros(()) if zero is None else zero.reshape(shape)
    return tensor.reshape([n for pair in pairs for n in pair]), scale.reshape(shape), zero


def signed_scale_range(
    scale: Tensor, level_low: int, level_high: int, eps: float
) -> tuple[Tensor, Tensor]:
    scale = torch.where(scale.abs() < eps, eps, scale)
    low = torch.where(scale > 0, -scale, -scale / level_low * level_high)
    return low, ((2 + 1 / level_low) * scale).abs()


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
    # Unlike NNCF's CPU kernel, its CUDA one counts in float32 and rounds ties away from zero.
    away, values = x.is_cuda, x.detach().to(at_least_float32(x.dtype) if x.is_cuda else x.dtype)
    steps = torch.maximum(torch.minimum(values, high), low).sub_(low).mul_(density)
    y = nearest(steps.sub_(nearest(-low * density, away)), away).div_(density).to(x.dtype)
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


def placed_quantize(
    input: Tensor,
    *,
    scale: Tensor,
    zero_point: Tensor,
    limits: Tensor,
    axis: int | None,
    group_size: int | None,
    name: str | None,
) -> Tensor:
    """Our own, which rounds as ONNX does. It carries its name, and is off without one."""
    if has_torch_function_unary(input):  # A recorder sees it as one call.
        given: Any = {"scale": scale, "zero_point": zero_point, "limits": limits, "name": name}
        return handle_torch_function(
            placed_quantize, (input,), input, axis=axis, group_size=group_size, **given
        )
    if name is None:
        return input.clone()
    scale, zero = (spread_over(t, axis, group_size, input) for t in (scale, zero_point))
    return snapped(input, scale, limits[0] - zero, limits[1] - zero).to(input.dtype)


def token_quantize(input: Tensor, *, name: str | None) -> Tensor:
    """Our own dynamic one. Each token has its own scale, so no other sample has a say in it."""
    if has_torch_function_unary(input):
        return handle_torch_function(token_quantize, (input,), input, name=name)
    if name is None:
        return input.clone()
    scale = token_scales(input.detach())
    values = steps_of(input.detach(), scale, -TOKEN_PEAK, TOKEN_PEAK).mul_(scale).to(input.dtype)
    return values + (input - input.detach()) if input.requires_grad else values


def token_scales(x: Tensor) -> Tensor:
    peaks = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))
    return (peaks.float() / TOKEN_PEAK).clamp(min=1e-30)


def spread_over(values: Tensor, axis: int | None, group_size: int | None, like: Tensor) -> Tensor:
    """A grid's scales or zero points, shaped to broadcast against `like`."""
    if group_size is None:
        return along(values, axis, like)
    return values.repeat_interleave(group_size, axis)
