"""Races candidates, after dropping those that cannot be made or that disagree."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import first_line
from ..extract.block import Block
from ..support.memory import raise_if_out_of_memory
from ..support.timing import race
from ..support.tolerances import relative_error
from .integers import IntegerLayer
from .layers import KERNELS, float_kernels
from .reference import INT8_TOLERANCE, BlockReference, Mismatch

_MARGIN = 0.95  # A candidate must beat the first by more than the clock's noise.


def try_each(
    makers: Mapping[str, Callable[[], Any]], note: Callable[[str, str], None]
) -> dict[str, Any]:
    """What could be made. `note` hears each other name, with the reason."""
    made = {}
    for name, make in makers.items():
        try:
            made[name] = make()
        except Exception as error:  # This build of torch, or this processor, may lack it.
            raise_if_out_of_memory(error)
            note(name, reason_for(error))
    return made


def reason_for(error: Exception) -> str:
    return f"{'dropped' if isinstance(error, Mismatch) else 'skipped'}: {first_line(error)}"


def ranked(
    works: Mapping[str, Callable[[], Any]], device: torch.device, **timing: Any
) -> dict[str, float]:
    """Each one's seconds, best first. The first that is given is the one to beat."""
    timings, first = race(works, device, **timing), next(iter(works))
    order = sorted(works, key=lambda x: timings[x].median / (1 if x == first else _MARGIN))
    return {name: timings[name].median for name in order}


def fastest_kernel(block: Block, x: Tensor) -> str:
    names, reference = float_kernels(block, x), BlockReference(block, x, block)

    def work(name: str) -> Callable[[], Any]:
        reference.check(kernel := KERNELS[name](block, x))
        return functools.partial(kernel, x)

    if "channels_last" in names:  # The whole model is in that layout.
        names.remove("folded")
    works = try_each({name: functools.partial(work, name) for name in names}, lambda *_: None)
    return next(iter(ranked(works, x.device, patience=0.05))) if works else "folded"


def saturates(layer: IntegerLayer, block: Block) -> bool:
    """On bytes that are all at one end or the other, as the worst input's would be."""
    shape = (1, *layer.shape[1:]) if len(layer.shape) == block.weight.dim() else layer.shape
    ends = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.75
    x = ends.to(torch.uint8) * layer.entering.top
    return relative_error(layer(x), block(layer.entering.to_floats(x))) > INT8_TOLERANCE
