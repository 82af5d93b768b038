"""Reads a grid from the quantizer call that produced a value."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..graph import fake_quant, ops
from ..graph.interpreter import evaluate
from ..graph.node import Depends, Node
from ..graph.primitives import after
from .grid import Grid, make_grid, on_device, with_integers

# Operations whose results stay on the per-tensor grid of their input.
_KEEP_GRID = ops.RESHAPES | {"relu", "max_pool1d", "max_pool2d", "max_pool3d", "getitem"}


def weight_grid(weight: Node) -> Grid | None:
    """The grid of a constant, checked by requantizing its value."""
    node = weight
    while node.op and (node.kind in ops.CASTS | ops.RESHAPES or ops.is_identity(node)):
        node = node.args[0]
    grid = quantizer_grid(node) or _arithmetic_grid(node, evaluate(weight))
    if grid is None or node.dtype is None or not node.dtype.is_floating_point:
        return None
    return with_integers(
        dataclasses.replace(grid, eps=torch.finfo(node.dtype).eps), evaluate(weight)
    )


def activation_grid(node: Node) -> Grid | None:
    """The grid that an activation was put on, by its producer or a little before it."""
    direct = True
    while node.kind in _KEEP_GRID or ops.is_identity(node):
        direct &= ops.is_identity(node)
        node = node.args[0]
    grid = quantizer_grid(node)
    return grid if grid and (direct or grid.axis is None) else None


def quantizer_grid(node: Node) -> Grid | None:
    """The fixed grid of a node that is a known quantizer."""
    if node.kind not in _READERS or node.op is None or any(map(_is_live, node.inputs[1:])):
        return None
    grid = _READERS[node.kind](node)
    return on_device(grid, node.device) if grid and node.device else grid


def _is_live(node: Node) -> bool:
    return node.depends is not Depends.NOTHING


def _listed(scale: Any, zero: Any, qmin: int, qmax: int, axis: int | None) -> Grid | None:
    """A grid from parameters that are flat lists along `axis`."""
    scale, zero = torch.as_tensor(scale).flatten(), torch.as_tensor(0 if zero is None else zero)
    return make_grid(scale, zero.flatten().float(), qmin, qmax, (axis or 0) + 1)


def _axis(axis: int | None, node: Node) -> int | None:
    return axis % len(node.shape) if axis and node.shape else axis


def _nncf(node: Node) -> Grid | None:
    given = evaluate(node.kwargs)
    qmin, levels = given["level_low"], given["levels"]
    if "scale" in given:
        high = given["scale"].abs() + given["eps"]
        low, span = fake_quant.symmetric_range(high, qmin, given["level_high"])
    else:
        width = given["input_range"].abs() + given["eps"]
        low, span = fake_quant.asymmetric_range(given["input_low"], width, levels)
    scale = span / (levels - 1)
    zero = qmin + torch.round(-low / scale)
    return make_grid(scale, zero, qmin, qmin + levels - 1, (node.shape and len(node.shape)) or None)


def _fake_quantize(node: Node) -> Grid | None:
    given = evaluate(node.kwargs)
    limits = given["quant_min"], given["quant_max"]
    return _listed(given["scale"], given["zero_point"], *limits, _axis(given.get("axis"), node))


def _learnable(node: Node) -> Grid | None:
    scale, zero, *rest = evaluate(node.args[1:])
    axis = rest.pop(0) if "channel" in node.kind else None
    return _listed(scale, zero.round().clamp(*rest[:2]), rest[0], rest[1], _axis(axis, node))


def _observing(node: Node) -> Grid | None:
    given = evaluate(node.kwargs)
    if not given["fake_quant_on"] or (given["observer_on"] and _is_live(node)):
        return None
    if given["observer_on"]:  # It uses the parameters that it has just written.
        for key in ("scale", "zero_point"):
            pair = node.kwargs[key], node
            written = Node(node.index + 1, key, "after", after, pair, inputs=pair)
            given[key] = evaluate(written, {node.args[0]: evaluate(node.args[0])})
    limits = given["quant_min"], given["quant_max"]
    axis = _axis(given["ch_axis"], node) if given["per_row_fake_quant"] else None
    return _listed(given["scale"], given["zero_point"], *limits, axis)


def _dequantize(node: Node) -> Grid | None:
    if node.op is fake_quant.dequantize:
        given = evaluate(node.kwargs)
        axis = _axis(given.get("axis"), node)
        return _listed(given["scale"], given["zero_point"], given["qmin"], given["qmax"], axis)
    source = node.args[0]
    if source.kind not in ("quantize_per_tensor", "quantize_per_channel") or source.kwargs:
        return None
    if any(map(_is_live, source.inputs[1:])):
        return None
    scale, zero, *axis, dtype = evaluate(source.args[1:])
    limits = torch.iinfo(dtype)
    return _listed(scale, zero, limits.min, limits.max, _axis(axis[0], node) if axis else None)


_READERS: dict[str, Callable[[Node], Grid | None]] = {
    "symmetric_quantize": _nncf,
    "asymmetric_quantize": _nncf,
    "fake_quantize_per_tensor_affine": _fake_quantize,
    "fake_quantize_per_channel_affine": _fake_quantize,
    "fake_quantize_learnable_per_tensor_affine": _learnable,
    "fake_quantize_learnable_per_channel_affine": _learnable,
    "fused_moving_avg_obs_fake_quant": _observing,
    "dequantize": _dequantize,
}


def _arithmetic_grid(node: Node, weight: Tensor) -> Grid | None:
    """Recognise `(integers - zero_point) * scale`, written out in any toolkit's own code."""
    if node.kind in ("add", "sub") and len(node.args) == 2:  # NNCF's FX back end subtracts zeros.
        node, offset = _larger_first(node)
        if not isinstance(node, Node) or torch.as_tensor(evaluate(offset)).any():
            return None
    if node.kind not in ("mul", "div") or len(node.args) != 2:
        return None
    steps, scale = _larger_first(node)
    scale = torch.as_tensor(evaluate(scale), device=weight.device)
    scale, zero = (scale if node.kind == "mul" else 1 / scale), torch.zeros(())
    if isinstance(steps, Node) and steps.kind in ("add", "sub") and len(steps.args) == 2:
        sign = 1 if steps.kind == "sub" else -1
        steps, offset = _larger_first(steps)
        zero = sign * torch.as_tensor(evaluate(offset)).float()
    limits = _integer_range(steps)
    if limits is None or not scale.is_floating_point():
        return None
    if node.shape != weight.shape and scale.numel() > 1:  # Quantized as a matrix, then reshaped.
        scale, zero = (t.reshape(-1, *[1] * (weight.dim() - 1)) for t in (scale, zero))
    return make_grid(scale, zero, *limits, weight.dim())


def _larger_first(node: Node) -> tuple[Any, Any]:
    first, second = node.args
    sizes = [math.prod(x.shape or ()) if isinstance(x, Node) else 0 for x in node.args]
    return (
        (second, first) if sizes[1] > sizes[0] and node.kind in ("add", "mul") else (first, second)
    )


def _integer_range(node: Any) -> tuple[int, int] | None:
    """The range of a value that was rounded or stored as integers; `None` for any other."""
    top, bounds = node, list[Any]([None, None])
    while isinstance(node, Node):
        if node.kind == "round" or node.dtype in (torch.int8, torch.uint8, torch.int16):
            break
        if node.kind == "clamp":
            bounds = _clamp_bounds(node)
        elif node.kind == "where" and len(node.args) == 3:  # A clamp, one side at a time.
            limit = torch.as_tensor(evaluate(node.args[1]))
            side = 1 if node.args[0].kind in ("gt", "ge") else 0
            bounds[side] = limit if limit.numel() == 1 else None
            node = node.args[2]
            continue
        elif node.kind not in ops.CASTS | ops.COPIES | ops.RESHAPES:
            return None
        node = node.args[0]
    else:
        return None
    if node.kind == "round" and node.args[0].kind == "clamp":
        bounds = _clamp_bounds(node.args[0])
    if bounds[0] is not None and bounds[1] is not None:
        return round(float(bounds[0])), round(float(bounds[1]))
    if node.kind == "constant":
        return torch.iinfo(node.value.dtype).min, torch.iinfo(node.value.dtype).max
    low, high = (int(end) for end in evaluate(top).aminmax())
    if low >= 0:
        return 0, 2 ** high.bit_length() - 1
    half = 2 ** max(-low - 1, high).bit_length()
    return -half, half - 1


def _clamp_bounds(node: Node) -> list[Any]:
    given = dict(zip(("min", "max"), node.args[1:], strict=False)) | node.kwargs
    bounds = [evaluate(given.get(key)) for key in ("min", "max")]
    return [None if isinstance(b, Tensor) and b.numel() > 1 else b for b in bounds]
