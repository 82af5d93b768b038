"""The step "ranges": chooses the range of each activation's quantizer by its squared error."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

from torch import Tensor

from ..analysis.outputs import OutputMeter
from ..analysis.probing import Probe
from ..analysis.replay import OnActivation
from ..analysis.samples import Batch, Side
from ..errors import ExtractionError, first_sentence
from ..extract.grid_edits import check_storable
from ..extract.placement import Edit, Entry
from ..ir.grid import Grid, is_same
from ..ir.program import Program
from ..ir.quantizers import QuantizerMatch
from ..report import Row
from ..support import ranks
from .histogram import Histogram, by_scale
from .rows import report_row


def with_better_ranges(workspace, placement, layers, journal):
    grids, rows = journal.keep("", Ranges(workspace, placement, layers).solve)
    return placement.then(Edit([Entry(k, x) for k, x in grids.items()])), rows


class Ranges:
    """From the float model's activations. It is of the whole model, and comes before the others."""

    name = "ranges"

    def __init__(self, workspace, placement, layers: Collection[str] | None) -> None:
        """With `layers`, only for the quantizers that feed those."""
        self.samples, self.w, self.p = workspace.samples, workspace, placement
        found: dict[str, tuple[Program, QuantizerMatch]] = {}
        for program in (workspace.program(placement, x) for x in workspace.routes):
            for name, match in program.quantizers.items():
                is_wanted = layers is None or not set(match.layers).isdisjoint(layers)
                if match.role == "activation" and is_wanted:
                    found.setdefault(name, (program, match))
        self.quantizers = {name: found[name] for name in ranks.common(found)}

    def check(self, name: str) -> Grid:
        """A quantizer's grid, if the model could store another."""
        program, match = self.quantizers[name]
        if (grid := match.quantizer.grid) is None:
            raise ExtractionError(match.quantizer.note)
        check_storable(program, match, grid.replace(scale=grid.scale * 2))
        return grid

    def solve(self) -> tuple[dict[str, Grid], list[Row]]:
        """New grids, if the outputs gain by them, and the report's rows."""
        grids, rows = {}, {}
        for name in self.quantizers:
            try:
                grids[name] = self.check(name)
            except ExtractionError as error:
                rows[name] = report_row(name, "", [f"ranges: {first_sentence(error)}"])
        if not grids:
            return {}, list(rows.values())
        originals = self.samples.on(Side.FIT)
        fitted = self._histograms(grids, originals)
        judged = self._histograms(grids, self.samples.validation_batches(Side.CHOOSE))
        new = {x: fitted[x].best_grid(self.quantizers[x][1].has_free_zero_point) for x in grids}
        new = {name: grid for name, grid in new.items() if not is_same(grid, grids[name])}
        before, after = self._outputs_with([{}, new])
        kept = {} if after.is_worse_than(before) else new
        for name, grid in grids.items():
            why = "new ones made the outputs worse" if name in new else "it has the best one"
            steps, notes = (self.name, []) if name in kept else ("", [f"ranges: {why}"])
            sqnrs = judged[name].sqnr(grid), judged[name].sqnr(kept.get(name, grid))
            rows[name] = report_row(name, steps, notes, None, None, *sqnrs)
        for name in rows:
            rows[name]["label"] = self.quantizers[name][1].label
        return kept, [rows[name] for name in self.quantizers]

    @functools.cached_property
    def _probes(self) -> dict[object, Probe]:
        return {x: Probe(self.w.pair(self.p, x)) for x in self.w.routes}

    def _outputs_with(self, choices: list[dict[str, Grid]]) -> list[OutputMeter]:
        """With float weights, and each of these sets of new grids for the activations."""

        def run(grids, batch):
            probe = self._probes[self.w.route(batch)]
            return probe.run(probe.replay.inputs(batch.load()), on_activation=on_grids(grids))

        return [
            self.w.score(functools.partial(run, x), self.samples.validation_batches(Side.CHOOSE))
            for x in choices
        ]

    def _histograms(self, grids: dict[str, Grid], batches: list[Batch]) -> dict[str, Histogram]:
        histograms = {name: Histogram(grid) for name, grid in grids.items()}

        def observe(mask: Tensor | None, name: str, x: Tensor, _: Callable[[], Tensor]) -> Tensor:
            if name in grids and x.numel():
                histograms[name].add(by_scale(grids[name], x, mask))
            return x.clone()

        for batch in batches:
            inputs = self.w.route(batch).quantized.inputs(batch.load())
            observer = functools.partial(observe, batch.mask)
            self._probes[self.w.route(batch)].run(inputs, on_activation=observer)
        for histogram in histograms.values():
            histogram.close()
        return histograms


def on_grids(grids: dict[str, Grid]) -> OnActivation:
    """These quantizers get new grids, and the others stay as they are."""
    return lambda name, x, run: grids[name].snap(x) if name in grids else run()
