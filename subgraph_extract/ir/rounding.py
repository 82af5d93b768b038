"""Rounding to a grid. Every quantizer, solver and exporter here does it by these calls."""

import torch
from torch import Tensor

from ..support.devices import at_least_float32


def nearest(steps: Tensor, ties_away: bool = False) -> Tensor:
    """Ties go to even, or else away from zero as in C. It may overwrite `steps`."""
    if not ties_away:
        return steps.round_()
    whole = steps.trunc()  # Adding a half first would also move the value just below a tie.
    return whole + steps.sign() * ((steps - whole).abs() >= 0.5)


def skips_integers(eps: float, levels: int) -> bool:
    """Whether a float type of this precision is too coarse to tell so many levels apart."""
    return eps * levels >= 0.5


def steps_of(
    x: Tensor,
    scale: Tensor,
    low: Tensor | int,
    high: Tensor | int,
    *,
    by_reciprocal: bool = False,
) -> Tensor:
    """The nearest whole number of scales, from `low` to `high`. These exclude the zero point.

    It counts in float32 or wider, since float16 holds no more than 2,048 whole numbers. Torch's
    quantizers multiply `by_reciprocal`, which now and then rounds otherwise than dividing does.
    """
    x = x.to(at_least_float32(x.dtype))
    steps = nearest(x * (1.0 / scale) if by_reciprocal else x / scale)
    if isinstance(low, Tensor):  # Two passes are quicker than one with a pair of tensors.
        return steps.clamp_min_(low).clamp_max_(high)
    return steps.clamp_(low, high)  # type: ignore[arg-type]


def snapped(x: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Those steps times the scale. Gradients pass straight through, inside the range."""
    low, high = low.to(scale.dtype), high.to(scale.dtype)
    steps = steps_of(x.detach(), scale.detach(), low, high)
    if not (torch.is_grad_enabled() and (x.requires_grad or scale.requires_grad)):
        return steps.mul_(scale)
    exact = (x.to(steps.dtype) / scale).clamp(low, high)
    return (steps + (exact - exact.detach())) * scale
