"""Ranges for new quantizers: the mean, over samples, of each sample's least and greatest value."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..analysis.parts import parts_of
from ..analysis.positions import fitted
from ..analysis.replay import Replay
from ..ir import ops
from ..ir.grid import Grid
from ..ir.node import Node, Tape
from ..ir.program import Program
from ..support import ranks

_FLAT_BEYOND = {
    "sigmoid": (-8.0, 8.0),
    "hardsigmoid": (-3.0, 3.0),
    "tanh": (-4.0, 4.0),
    "silu": (-7.0, math.inf),
    "hardswish": (-3.0, math.inf),
    "gelu": (-4.0, math.inf),
}
"""Outside these inputs a function hardly changes, so no step is spent there."""


class Extremes:
    """Of some nodes of a tape, and of its inputs."""

    def __init__(self, program: Program, nodes: Iterable[Node], in_parts: Iterable[Node]) -> None:
        self.tape, self._checked = program.tape, set(in_parts)
        self._replay, self._nodes = Replay(program), set(nodes)
        self._sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
        self.mixed: set[Node] = set()
        """Those of `in_parts` whose parts differ in scale."""

    def add(self, inputs: list[Tensor], mask: Tensor | None) -> None:
        def observe(node: Node, call: Callable[[Any], Tensor], _: Any = None) -> Tensor:
            x = call({})
            if node in self._checked and parts_of(x):
                self.mixed.add(node)
            if x.numel():
                self._sums[node.name] += _summed_ends(x, len(inputs[0]), mask)
            return x

        for node, x in zip(self.tape.inputs, inputs, strict=True):
            if node in self._nodes:
                observe(node, lambda _, x=x: x)  # type: ignore[misc]
        self._replay.overridden({node: {} for node in self._nodes}, on_call=observe)(inputs)

    def grid(self, nodes: list[Node], symmetric: bool) -> Grid:
        """One byte's grid that serves them all."""
        ends = [self._range(node) for node in nodes]
        low, high = min(0.0, *(x for x, _ in ends)), max(0.0, *(x for _, x in ends))
        scale = max(max(high, -low) / 127 if symmetric else (high - low) / 255, 1e-12)
        zero, limits = (0, (-128, 127)) if symmetric else (round(-low / scale), (0, 255))
        place = nodes[0].device
        return Grid(
            torch.tensor(scale, device=place), torch.tensor(zero, device=place).int(), *limits, None
        )

    def _range(self, node: Node) -> tuple[float, float]:
        low, high, count = sum(ranks.gather(self._sums[node.name])).tolist()  # type: ignore[union-attr]
        least, most = _felt_range(self.tape, node)
        return max(low / (count or 1), least), min(high / (count or 1), most)


def _summed_ends(x: Tensor, samples: int, mask: Tensor | None) -> Tensor:
    """The sums of the least and of the greatest values, and the number of samples."""
    x = x.detach().float()
    if (keep := fitted(mask, tuple(x.shape[:-1]))) is not None:
        x = x * keep.unsqueeze(-1).to(x.device)
    rows = x.reshape(samples if x.shape[:1] == (samples,) else 1, -1)
    if not rows.sum().isfinite():
        rows = rows.nan_to_num(0, 0, 0)
    ends = [float(end.sum()) for end in (rows.amin(1), rows.amax(1))]
    return torch.tensor([*ends, len(rows)], dtype=torch.float64)


def _felt_range(tape: Tape, node: Node) -> tuple[float, float]:
    """Beyond which no reader's result changes."""
    readers = tape.readers(node)
    if sorted(x.kind for x in readers) == ["mul", "sigmoid"] and readers[0] in readers[1].inputs:
        return _FLAT_BEYOND["silu"]
    everything = -math.inf, math.inf
    felt = [
        _felt_range(tape, x) if ops.is_identity(x) else _FLAT_BEYOND.get(x.kind, everything)
        for x in readers
    ]
    if not felt or node in tape.outputs:
        return everything
    return min(low for low, _ in felt), max(high for _, high in felt)
