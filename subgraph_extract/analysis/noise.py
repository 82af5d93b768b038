"""Seeded inputs on which to check an engine or a file, beside its example."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ir.grid import Grid
from ..ir.node import Node
from ..ir.program import Program
from ..support.memory import ignoring
from ..support.trees import map_tensors
from .replay import Replay


def with_noise(values: Any, strength: float) -> Any:
    """`strength` is in standard deviations of each tensor."""

    def spread(x: Tensor) -> float:
        return float(x.float().std(correction=0)) or 1.0

    return _drawn(values, lambda x, noise: x + (noise * spread(x) * strength).to(x))


def noise_like(values: Any, deviation: float = 1.0) -> Any:
    return _drawn(values, lambda x, noise: (noise * deviation).to(x))


def reach_of(grid: Grid) -> float:
    """The largest magnitude on a grid."""
    steps = torch.maximum(grid.qmax - grid.zero_point, grid.zero_point - grid.qmin)
    return float((steps * grid.scale.abs()).max())


def gain_that_fills(replay: Replay, noise: list[Tensor]) -> float | None:
    """How much stronger noise has to be for many values to reach the first quantizers' ends."""
    program = replay.program
    first, gains = _first_quantizers(program), []

    def observe(name: str, x: Tensor, quantize: Callable[[], Tensor]) -> Tensor:
        if name in first and (spread := float(x.float().std(correction=0))) > 0:
            gains.append(reach_of(first[name]) / spread)
        return quantize()

    if first:
        with ignoring(Exception):  # The model may refuse such input.
            replay = replay.overridden(on_activation=observe)
            last = max(program.quantizers[name].sites[0].node.index for name in first)
            replay.run_to(replay.start(noise), last + 1)
    return max(gains, default=None)


def _first_quantizers(program: Program) -> dict[str, Grid]:
    """Those of activations that no other comes before."""
    matches = [match for match in program.quantizers.values() if match.role == "activation"]
    behind: set[Node] = {site.node for match in matches for site in match.sites}
    for node in program.tape.nodes:
        if not behind.isdisjoint(node.inputs):
            behind.add(node)
    first = (match for match in matches if match.sites[0].source not in behind)
    return {match.name: grid for match in first if (grid := match.quantizer.grid)}


def _drawn(values: Any, combine: Callable[[Tensor, Tensor], Tensor]) -> Any:
    """Pixels that come as bytes are drawn anew. Other integers and additive masks stay."""
    generator = torch.Generator().manual_seed(0)

    def draw(x: Tensor) -> Tensor:
        if x.dtype == torch.uint8 and x.dim() > 2:
            return torch.randint(256, x.shape, generator=generator).to(x)
        if not x.is_floating_point() or not x.isfinite().all():
            return x
        return combine(x, torch.randn(x.shape, generator=generator))

    return map_tensors(values, draw)
