"""The one fitter of activations' ranges. Each gets the one that costs the outputs least.

A histogram foresees that from gradients. Those say nothing of a value that has saturated, so the
model is then run with the clipping that was chosen, and what harms it more than foreseen is undone.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from ..analysis.positions import fitted
from ..analysis.probing import Probe, tracked
from ..analysis.samples import Batch, Side
from ..analysis.workspace import Workspace
from ..extract.placement import Placement
from ..ir.grid import Grid, clipped
from ..support import ranks
from .histogram import Histogram

UNLIMITED = math.inf, math.inf
_ROUNDS, _SUSPECT = 3, 1 / 8
"""Ends that cause this share of the clipping's noise are measured one by one."""
_End = tuple[str, int]
"""A quantizer's name, and 0 for its low end or 1 for its high one."""


class RangeFitter:
    """For the quantizers that have `histograms`. In its runs, the others clip and do not round."""

    def __init__(
        self,
        workspace: Workspace,
        placement: Placement,
        histograms: Mapping[str, Histogram],
        float_weights: bool,
    ) -> None:
        self.workspace, self.histograms = workspace, histograms
        self.batches = workspace.samples.on(Side.FIT)
        pairs = {route: workspace.pair(placement, route) for route in workspace.routes}
        self.probes = {route: Probe(models, float_weights) for route, models in pairs.items()}
        found = (x for pair in pairs.values() for x in pair.quantized.program.quantizers.values())
        self._others = {x.name: x.quantizer.grid for x in found if x.name not in histograms}

    def fit(
        self, keeps_old: bool, shown: bool, observe: Callable[[str, Tensor], None] | None = None
    ) -> dict[str, Grid]:
        """With `keeps_old`, each quantizer's own grid is among the candidates."""
        batches = ranks.with_progress(self.batches, "Fitting ranges", shown, "batch")
        signal = sum(ranks.gather(sum(self._probe(batch, observe) for batch in batches)))
        for histogram in self.histograms.values():
            histogram.close(signal)
        grids = {name: x.best_grid(keeps_old) for name, x in self.histograms.items()}
        for _ in range(_ROUNDS):
            surprises = {k: x for each in ranks.gather(self._surprises(grids)) for k, x in each}
            for (name, side), noise in surprises.items():
                self.histograms[name].correct(grids[name], side, noise)
            grids |= {name: self.histograms[name].best_grid(keeps_old) for name, _ in surprises}
            if not surprises:
                break
        for batch in self.batches:
            self.workspace.store.drop((batch, "unclipped"))
        return grids

    def _probe(self, batch: Batch, observe: Callable[[str, Tensor], None] | None) -> float:
        """Fills the histograms, and returns the outputs' energy."""
        probe, anchors = self.probes[self.workspace.route(batch)], list[Tensor]()

        def tap(name: str, x: Tensor, _: object) -> Tensor:
            y = self._unrounded(name, x)
            if name in self.histograms and y.numel():
                keep = fitted(batch.mask, tuple(y.shape[:-1]))
                seen = y.detach() if keep is None else y.detach() * keep[..., None].to(y.device)
                y = tracked(y, anchors)
                y.register_hook(self.histograms[name].add(seen, batch.size))
                if observe:
                    observe(name, seen)
            return y

        with torch.enable_grad():
            replay = probe.replay.overridden(probe.floats, tap, keeps_gradients=True)
            outputs = replay.run(batch.load())
            list(probe.backward_passes(outputs, anchors, batch.mask, batch.seed, 1))
        self.workspace.store.put((batch, "unclipped"), outputs := [y.detach() for y in outputs])
        return probe.signal(outputs, batch.mask)

    def _surprises(self, grids: dict[str, Grid]) -> list[tuple[_End, float]]:
        """If clipping alone does more harm than was foreseen in all: the ends to blame for it."""
        foreseen, ends = 0.0, list[_End]()
        for name, histogram in self.histograms.items():
            foreseen += float(histogram.error(chosen := histogram.ends_of(grids[name])).sum())
            ends += [(name, side) for side in (0, 1) if histogram.clips(chosen)[:, side].any()]
        noises = {x: self._noise(grids, x, ends) for x in self.batches if ends}
        total = sum(ranks.gather(sum(noises.values())))
        if total <= foreseen or not any(noises.values()):
            return []
        worst = max(noises, key=noises.__getitem__)
        measure = functools.partial(self._noise, grids, worst)
        found = _culprits(ends, noises[worst], measure, _SUSPECT * noises[worst])
        return [(end, noise * total / noises[worst]) for end, noise in found]

    def _noise(self, grids: dict[str, Grid], batch: Batch, ends: list[_End]) -> float:
        def clip(name: str, x: Tensor, _: object) -> Tensor:
            x, sides = self._unrounded(name, x), [(name, side) in chosen for side in (0, 1)]
            return clipped(grids[name], x, *sides) if any(sides) else x

        probe, chosen = self.probes[self.workspace.route(batch)], set(ends)
        outputs = probe.replay.overridden(probe.floats, clip).run(batch.load())
        return probe.noise(outputs, self.workspace.store.peek((batch, "unclipped")), batch.mask)

    def _unrounded(self, name: str, x: Tensor) -> Tensor:
        if name in self.histograms:
            low, high = self.histograms[name].limits
            return x.clamp(-low, high)
        grid = self._others.get(name)
        return x.clone() if grid is None else clipped(grid, x)


def _culprits(
    ends: list[_End], noise: float, measure: Callable[[list[_End]], float], least: float
) -> Iterator[tuple[_End, float]]:
    """By halving: each of the ends that causes more than `least` alone."""
    if len(ends) == 1:
        yield ends[0], noise
    for half in (ends[: len(ends) // 2], ends[len(ends) // 2 :]) if ends[1:] else ():
        if (part := measure(half)) > least:
            yield from _culprits(half, part, measure, least)
