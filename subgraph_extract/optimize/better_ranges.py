"""The step "ranges". It is of the whole model, with float weights, and comes before the others."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection

from torch import Tensor

from ..analysis.outputs import OutputMeter
from ..analysis.positions import counted
from ..analysis.samples import Batch, Side
from ..analysis.sqnr import SQNRMeter
from ..analysis.workspace import Workspace
from ..errors import ExtractionError, first_sentence
from ..extract.grid_edits import check_storable
from ..extract.placement import Placement
from ..ir.grid import Grid, is_same
from ..ir.program import Program
from ..ir.quantizers import QuantizerMatch
from ..report import Row
from ..support import ranks
from .histogram import Histogram
from .problem import report_row
from .ranges import UNLIMITED, RangeFitter


def better_ranges(
    workspace: Workspace, placement: Placement, layers: Collection[str] | None, shown: bool
) -> tuple[dict[str, Grid], list[Row], list[str]]:
    """New grids, if the outputs gain by them, the report's rows, and the samples that were fitted.

    With `layers`, it is for the quantizers that feed those.
    """
    found: dict[str, tuple[Program, QuantizerMatch]] = {}
    for program in (workspace.program(placement, route) for route in workspace.routes):
        for name, match in program.quantizers.items():
            is_wanted = layers is None or not set(match.layers).isdisjoint(layers)
            if match.role == "activation" and is_wanted:
                found.setdefault(name, (program, match))
    rows, histograms = dict.fromkeys(ranks.common(found), Row()), {}
    for name in rows:
        try:
            histograms[name] = _histogram_for(*found[name])
        except ExtractionError as error:
            rows[name] = report_row(name, "", [f"ranges: {first_sentence(error)}"])
    kept: dict[str, Grid] = {}
    if histograms:
        fitter = RangeFitter(workspace, placement, histograms, float_weights=True)
        new = {
            k: x for k, x in fitter.fit(True, shown).items() if not is_same(x, histograms[k].grid)
        }
        (before, old_sqnrs), (after, new_sqnrs) = (_measured(fitter, x) for x in ({}, new))
        kept, new_sqnrs = ({}, old_sqnrs) if after.is_worse_than(before) else (new, new_sqnrs)
    for name in histograms:
        why = "new ones made the outputs worse" if name in new else "it has the best one"
        steps, notes = ("ranges", []) if name in kept else ("", [f"ranges: {why}"])
        sqnrs = old_sqnrs[name], (new_sqnrs if name in kept else old_sqnrs)[name]
        rows[name] = report_row(name, steps, notes, None, None, *sqnrs)
    labelled = [row | {"label": found[name][1].label} for name, row in rows.items()]
    return kept, labelled, sorted(workspace.samples.fitted())


def _histogram_for(program: Program, match: QuantizerMatch) -> Histogram:
    """It raises if the model could not store another grid."""
    if (grid := match.quantizer.grid) is None:
        raise ExtractionError(match.quantizer.note)
    check_storable(program, match, grid.replace(scale=grid.scale * 2))
    return Histogram(grid, match.has_free_zero_point, UNLIMITED)


def _measured(fitter: RangeFitter, grids: dict[str, Grid]) -> tuple[OutputMeter, dict[str, float]]:
    """With these new grids: the outputs, and each quantizer's own SQNR."""
    workspace, meters = fitter.workspace, defaultdict[str, SQNRMeter](SQNRMeter)

    def quantize(batch: Batch, name: str, x: Tensor, run: Callable[[], Tensor]) -> Tensor:
        y = grids[name].snap(x) if name in grids else run()
        if name in fitter.histograms and x.numel():
            meters[name].add(*(counted(t, batch.mask) for t in (y.reshape(x.shape), x)))
        return y

    def run(batch: Batch) -> list[Tensor]:
        probe = fitter.probes[workspace.route(batch)]
        inputs = probe.replay.inputs(batch.load())
        return probe.run(inputs, on_activation=functools.partial(quantize, batch))

    batches = (*workspace.samples.validation_batches(Side.CHOOSE), *workspace.samples.also_fitted)
    outputs = workspace.score(run, dict.fromkeys(batches))
    everyones = ranks.gather(meters)
    return outputs, {k: sum((x[k] for x in everyones), SQNRMeter()).sqnr for k in fitter.histograms}
