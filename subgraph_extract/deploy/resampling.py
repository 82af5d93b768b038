"""Adaptive pools and antialiased resizes, as windows that the file works out for any size.

The exporter would keep the example's windows of a pool, and OpenVINO resizes without antialiasing.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..ir.node import Node

_Filter = Callable[[Tensor], Tensor]


def _triangle(x: Tensor) -> Tensor:
    return (1 - x).clamp(min=0)


def _cubic(x: Tensor) -> Tensor:
    """Keys' filter, with a = -0.5."""
    near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
    return torch.where(x < 1, near, far * (x < 2))


_FILTERS: dict[str, tuple[_Filter, int]] = {"bilinear": (_triangle, 1), "bicubic": (_cubic, 2)}
"""Each with its radius."""


def resamples(node: Node) -> bool:
    if node.kind == "interpolate":
        return node.kwargs.get("mode") == "area" or bool(node.kwargs.get("antialias"))
    return bool(re.match(r"adaptive_(avg|max)_pool", node.kind))


def resample(kind: str, op: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    """`op` gives the shape. Its result is kept where the exporter gets that right."""
    result = op(x, *args, **options)
    shape = (result[0] if isinstance(result, tuple) else result).shape
    axes = [axis for axis in range(x.dim()) if str(shape[axis]) != str(x.shape[axis])]
    if options.get("antialias"):
        return _antialiased(x, shape, options)
    is_fixed = all(isinstance(x.shape[axis], int) for axis in axes)
    is_global = all(str(size) == "1" for size in shape[2:])
    if is_global and "max" in kind and isinstance(result, Tensor):  # Torch 2.11 cannot export it.
        return x.amax(axes, keepdim=True) if axes else x
    if is_fixed or is_global:
        return result
    if isinstance(result, tuple):
        raise ExtractionError("the indices of an adaptive pool need a fixed size")
    for axis in axes:
        x = _pooled(x.movedim(axis, -1), shape[axis], "max" in kind).movedim(-1, axis)
    return x


def _windows(x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(-1, indices.flatten()).unflatten(-1, indices.shape)


def _pooled(x: Tensor, count: int, takes_max: bool) -> Tensor:
    size, places = x.shape[-1], torch.arange(count)[:, None]
    starts, ends = places * size // count, ((places + 1) * size + count - 1) // count
    indices = starts + torch.arange(size // count + 2)
    windows = _windows(x, torch.minimum(indices, ends - 1))
    if takes_max:
        return windows.amax(-1)
    return (windows * ((indices < ends) / (ends - starts)).to(x.dtype)).sum(-1)


def _antialiased(x: Tensor, shape: torch.Size, options: dict[str, Any]) -> Tensor:
    weigh, radius = _FILTERS[options["mode"]]
    factors = None if options.get("recompute_scale_factor") else options.get("scale_factor")
    factors = factors if isinstance(factors, list | tuple) else [factors] * 2
    for axis, factor in zip((2, 3), factors, strict=True):
        size, count = x.shape[axis], shape[axis]
        old, new = (torch.scalar_tensor(n, dtype=torch.float32) for n in (size, count))
        if options.get("align_corners"):
            step = (old - 1) / (new - 1).clamp(min=1) * (new > 1)
        else:
            step = torch.scalar_tensor(1 / factor) if factor else old / new
        centres, width = (torch.arange(count)[:, None] + 0.5) * step, step.clamp(min=1)
        starts = (centres - radius * width + 0.5).floor().long()
        indices = starts + torch.arange(2 * radius * (2 * size // count + 1))
        weights = weigh((indices + 0.5 - centres).abs() / width)
        weights = weights * ((indices >= 0) & (indices < size))
        weights = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
        windows = _windows(x.movedim(axis, -1), indices.clamp(min=0).clamp(max=size - 1))
        x = (windows * weights).sum(-1).movedim(-1, axis)
    return x
