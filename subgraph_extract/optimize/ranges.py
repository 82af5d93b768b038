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
from ..support.data import size_of
from ..support.tolerances import relative_error
from .histogram import Histogram

UNLIMITED = math.inf, math.inf
_PROBED_SAMPLES, _PROBED_VALUES = 16, 2**24
"""All samples give values. So many give gradients, or more if the tensors are small."""
_ROUNDS, _SUSPECT = 3, 1 / 8
"""Ends that cause this share of the clipping's noise are measured one by one."""
_FAR = 0.25
"""As a share of an output's peak."""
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
        self.batches, self._signal = workspace.samples.on(Side.FIT), 0.0
        pairs = {route: workspace.pair(placement, route) for route in workspace.routes}
        self.probes = {route: Probe(models, float_weights) for route, models in pairs.items()}
        found = (x for pair in pairs.values() for x in pair.quantized.program.quantizers.values())
        self._others = {x.name: x.quantizer.grid for x in found if x.name not in histograms}

    def fit(
        self, keeps_old: bool, shown: bool, observe: Callable[[str, Tensor], None] | None = None
    ) -> dict[str, Grid]:
        """With `keeps_old`, each quantizer's own grid is among the candidates."""
        probed, samples = self._probed_seeds(), self.workspace.samples
        for batch in ranks.with_progress(self.batches, "Fitting ranges", shown, "batch"):
            self._add(batch, batch.seed in probed, observe)
        grids = self._best_grids(keeps_old)
        if any(ranks.gather(bool(unusual := self._unusual(grids)))):
            samples.note_fitted(unusual)
            self.batches += unusual
            for batch in unusual:
                self._add(batch, True, observe)
            grids = self._best_grids(keeps_old)
        for batch in samples.batches:
            self.workspace.store.drop((batch, "unclipped"))
        return grids

    def _best_grids(self, keeps_old: bool) -> dict[str, Grid]:
        signal = sum(ranks.gather(self._signal))
        for histogram in self.histograms.values():
            histogram.close(signal)
        grids = {name: x.best_grid(keeps_old) for name, x in self.histograms.items()}
        for _ in range(_ROUNDS):
            surprises = {k: x for each in ranks.gather(self._surprises(grids)) for k, x in each}
            for (name, side), noise in surprises.items():
                self.histograms[name].correct(side, noise)
            grids |= {name: self.histograms[name].best_grid(keeps_old) for name, _ in surprises}
            if not surprises:
                break
        return grids

    def _unusual(self, grids: dict[str, Grid]) -> list[Batch]:
        """The held-out batches with a sample that these ranges would ruin, and so must be fitted.

        Clipping gives it more error than is foreseen for a usual one, and moves an output far.
        """
        samples, found = self.workspace.samples, []
        usual = sum(x.foreseen for x in self.histograms.values()) / samples.count(Side.FIT)
        ends = [(name, side) for name in grids for side in (0, 1)]
        for batch in samples.on(*samples.spare_sides):
            before, after = (self._clipping(grids, batch, x) for x in ([], ends))
            probe = self.probes[self.workspace.route(batch)]
            triples = zip(probe.replay.outputs.values(), after, before, strict=True)
            moves = (
                relative_error(output.counted(y, batch.mask), output.counted(truth, batch.mask))
                for output, y, truth in triples
                if y.numel() and y.shape == truth.shape
            )
            if probe.noise(after, before, batch.mask) > usual and max(moves, default=0) > _FAR:
                found.append(batch)
        return found

    def _probed_seeds(self) -> set[int]:
        """Of the batches that give gradients: the same ones, on any number of ranks."""
        program = self.probes[self.workspace.routes[0]].replay.program
        sites = (x.sites[0] for name, x in program.quantizers.items() if name in self.histograms)
        values = sum(math.prod(site.node.shape or ()) for site in sites) or 1
        affordable = _PROBED_VALUES * size_of(self.workspace.samples.first) / values
        everyones = ranks.gather([(batch.seed, batch.size) for batch in self.batches])
        wanted, seeds = max(_PROBED_SAMPLES, affordable), set[int]()
        for seed, size in sorted(x for each in everyones for x in each):
            seeds |= {seed} if wanted > 0 else set()
            wanted -= size
        return seeds

    def _add(
        self, batch: Batch, is_probed: bool, observe: Callable[[str, Tensor], None] | None
    ) -> None:
        probe, anchors = self.probes[self.workspace.route(batch)], list[Tensor]()

        def tap(name: str, x: Tensor, _: object) -> Tensor:
            y = self._unrounded(name, x)
            if name in self.histograms and y.numel():
                keep = fitted(batch.mask, tuple(y.shape[:-1]))
                seen = y.detach() if keep is None else y.detach() * keep[..., None].to(y.device)
                on_gradient = self.histograms[name].add(seen, batch.size)
                if is_probed:
                    (y := tracked(y, anchors)).register_hook(on_gradient)
                if observe:
                    observe(name, seen)
            return y

        with torch.set_grad_enabled(is_probed):
            replay = probe.replay.overridden(probe.floats, tap, keeps_gradients=True)
            outputs = replay.run(batch.load())
            list(probe.backward_passes(outputs, anchors, batch.mask, batch.seed, 1))
        self.workspace.store.put((batch, "unclipped"), outputs := [y.detach() for y in outputs])
        self._signal += probe.signal(outputs, batch.mask)

    def _surprises(self, grids: dict[str, Grid]) -> list[tuple[_End, float]]:
        """If clipping alone does more harm than was foreseen in all: the ends to blame for it."""
        foreseen = sum(histogram.foreseen for histogram in self.histograms.values())
        ends = [(name, side) for name, x in self.histograms.items() for side in x.clipped_sides]
        noises = {x: self._noise(grids, x, ends) for x in self.batches if ends}
        total = sum(ranks.gather(sum(noises.values())))
        if total <= foreseen or not any(noises.values()):
            return []
        worst = max(noises, key=noises.__getitem__)
        measure = functools.partial(self._noise, grids, worst)
        found = _culprits(ends, noises[worst], measure, _SUSPECT * noises[worst])
        return [(end, noise * total / noises[worst]) for end, noise in found]

    def _noise(self, grids: dict[str, Grid], batch: Batch, ends: list[_End]) -> float:
        probe = self.probes[self.workspace.route(batch)]
        unclipped = self.workspace.store.peek((batch, "unclipped"))
        return probe.noise(self._clipping(grids, batch, ends), unclipped, batch.mask)

    def _clipping(self, grids: dict[str, Grid], batch: Batch, ends: list[_End]) -> list[Tensor]:
        """The outputs, if only these ends of the grids clip."""

        def clip(name: str, x: Tensor, _: object) -> Tensor:
            x, sides = self._unrounded(name, x), [(name, side) in chosen for side in (0, 1)]
            return clipped(grids[name], x, *sides) if any(sides) else x

        probe, chosen = self.probes[self.workspace.route(batch)], set(ends)
        return probe.replay.overridden(probe.floats, clip).run(batch.load())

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
