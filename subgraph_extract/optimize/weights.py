"""Gives each weight a grid that a runtime's kernels take, and keeps its integers if they can."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..deploy.runtime import Runtime
from ..extract.block import foldable_steps
from ..extract.build import bare_block
from ..extract.placement import Entry
from ..ir.find_quantizer import unrounded
from ..ir.grid import Grid, per_scale
from ..ir.interpreter import evaluate
from ..ir.layers import Match
from ..ir.program import Program
from ..ir.quantizers import QuantizerMatch


class Weight(NamedTuple):
    entry: Entry
    reason: str
    """Why its integers changed, if they did."""


def adapted_weights(
    program: Program, runtime: Runtime, narrowed: Collection[str]
) -> Iterator[Weight]:
    """Biases become floats: a runtime rounds them by itself, to suit the new scales."""
    for name, match in program.quantizers.items():
        if match.role == "activation" or (grid := match.quantizer.grid) is None:
            continue
        if any(used.shape != grid.integers().shape for _, used in match.uses):
            continue  # Layers use it in parts.
        value = evaluate(match.tensor)
        if match.role == "bias":
            yield Weight(Entry(name, None, value=value), "")
        elif grid.group_size is None and grid.bits <= 8:
            layer = program.matches[match.layers[0]] if match.layers else None
            if layer is not None or runtime.fusion.symmetric:
                yield _adapted(match, grid, value, layer, name in narrowed)


def _adapted(
    match: QuantizerMatch, grid: Grid, value: Tensor, layer: Match | None, is_narrowed: bool
) -> Weight:
    steps = grid.integers() - grid.broadcast(value)[1]
    axis, top, reason = layer.op.output_axis if layer else grid.axis, 127, ""
    if is_narrowed:
        top, reason = 63, "narrowed to 7 bits, as its kernels would saturate on x86 without VNNI"
    elif grid.axis not in (None, axis):
        reason = "requantized with a scale for each output channel, as its kernels need"
    elif steps.min() < -128 or steps.max() > 127:
        reason = "requantized without a zero point, as its kernels need"
    elif _has_no_opposite(steps, grid, layer):
        reason = "requantized within 127, so that a negative gain can go into its integers"
    if reason:
        value = unrounded(match.tensor)  # type: ignore[arg-type]
        new = symmetric_grid(value, axis, top)
        return Weight(Entry(match.name, new, value=new.snap(value)), reason)
    if grid.zero_point.any():  # The same steps, which fit a signed byte.
        low, high = int(steps.min()), int(steps.max())
        zero = torch.zeros_like(grid.zero_point)
        grid = dataclasses.replace(grid, zero_point=zero, qmin=min(low, -1), qmax=max(high, 1))
    return Weight(Entry(match.name, dataclasses.replace(grid, stored=None), value=value), "")


def _has_no_opposite(steps: Tensor, grid: Grid, layer: Match | None) -> bool:
    """Folding mirrors the integers where a scale or a gain is negative, and -128 cannot be."""
    if steps.min() > -128:
        return False
    sign = grid.broadcast(steps)[0].sign()
    if layer is not None and layer.chain:
        sign = sign * layer.op.spread(
            foldable_steps(bare_block(layer, "frozen", layer.layer)).gain.sign()
        )
    return bool((steps * sign).max() > 127)


def symmetric_grid(value: Tensor, axis: int | None, top: int) -> Grid:
    sizes = torch.ones(()) if axis is None else torch.ones(value.shape[axis])
    blank = Grid(sizes.to(value.device), sizes.to(value.device).int() * 0, -top, top, axis)
    peaks = per_scale(blank, value.float().abs(), torch.amax)
    return dataclasses.replace(blank, scale=(peaks / top).clamp(min=1e-20))
