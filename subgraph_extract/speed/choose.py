"""Races candidates, after dropping those that cannot be made or that disagree."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..modules.block import Block
from ..report import Report
from ..support.state import measuring
from ..support.tolerances import relative_error, tolerance
from . import kernels
from .integers import IntegerLayer
from .timing import race

INT8_TOLERANCE = 1e-3
_MARGIN = 0.95  # A candidate must beat the first by more than the clock's noise.
SATURATION = "its integer kernels saturate, as 8-bit weights do on x86 without VNNI"


class Outcome(NamedTuple):
    name: str
    winner: Any
    report: Report


def best_of(
    makers: Mapping[str, Callable[[], Any]],
    objection: Callable[[str, Any], str],
    work: Callable[[Any], Any],
    device: torch.device,
    **timing: Any,
) -> Outcome:
    """The first candidate is the one to beat, and needs no check. `timing` goes to `race`."""
    first, candidates, notes = next(iter(makers)), {}, {}
    for name, make in makers.items():
        try:
            candidate = make()
            notes[name] = "" if name == first else objection(name, candidate)
        except Exception as error:  # This build of torch, or this processor, lacks it.
            notes[name] = f"skipped: {(str(error) or repr(error)).splitlines()[0]}"
        if not notes[name]:
            candidates[name] = candidate
    works = {name: functools.partial(work, x) for name, x in candidates.items()}
    timings = race(works, device, **timing)
    best = min(timings, key=lambda name: timings[name].median / (1 if name == first else _MARGIN))
    rows = [
        {"name": name, "ms": timings[name].median * 1e3 if name in timings else None, "note": note}
        for name, note in notes.items()
    ]
    return Outcome(best, candidates[best], Report(rows, backend=best))


def fastest_kernel(block: Block, x: Tensor) -> str:
    names = [name for name in kernels.suited(block, x) if name not in ("int8", "cuda_graph")]
    names = [name for name in names if name != "folded" or "channels_last" not in names]
    makers = {name: functools.partial(kernels.made, name, block, x) for name in names}
    check = functools.partial(block_objection, block, x)
    return best_of(makers, check, lambda kernel: kernel(x), x.device, patience=0.05).name


@measuring
def block_objection(block: Block, x: Tensor, name: str, candidate: Any) -> str:
    """On the example, and on noise: an example of zeros would hide any wrong weight."""
    trials = [x, torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)]
    limit, grid = tolerance(x.dtype), block.layer.input_grid
    if "int8" in name and grid is not None:  # Large integers can saturate.
        trials, limit = (
            [grid.snap(x), grid.snap(trials[1] * grid.scale.max() * 2**grid.bits)],
            INT8_TOLERANCE,
        )
    for trial in trials:
        if (error := relative_error(candidate(trial), block(trial))) > limit:
            why = (
                f": {SATURATION}" if "int8" in name and block.grid and block.grid.bits == 8 else ""
            )
            return f"dropped: it differs from the block by {error:.1e}{why}"
    return ""


def saturates(layer: IntegerLayer, block: Block) -> bool:
    """On bytes that are all at one end or the other, as the worst input's would be."""
    shape = (1, *layer.shape[1:]) if len(layer.shape) == block.weight.dim() else layer.shape
    ends = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.75
    x = ends.to(torch.uint8) * layer.entering.top
    return relative_error(layer(x), block(layer.entering.to_floats(x))) > INT8_TOLERANCE
