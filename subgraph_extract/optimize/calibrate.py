"""Mends a quantized model, layer after layer, against its float twin."""

import functools
import importlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from ..analysis import wiring
from ..analysis.outputs import warn_if_few
from ..analysis.positions import MaskFunction
from ..analysis.samples import Side
from ..analysis.sqnr import SQNRMeter
from ..analysis.workspace import MEMORY_BUDGET, Run, Workspace
from ..errors import check_choice, check_names
from ..extract.placement import Edit, Entry, Placement
from ..report import Report, Row
from ..support import ranks
from ..support.data import Transform
from ..support.files import PathLike
from ..support.inputs import Data, Model
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from . import STEPS
from .better_ranges import better_ranges
from .journal import Journal
from .pipeline import Pipeline, check_is_quantized
from .problem import LayerStep, undone

LAYER_STEPS: dict[str, type[LayerStep]] = {
    name: importlib.import_module(f".step_{name}", __package__).STEP for name in STEPS[1:]
}


@on_out_of_memory("memory_budget or the size of each batch")
@measuring
def calibrate(
    float_model: Model,
    quantized_model: Model,
    data: Data,
    *,
    steps: Sequence[str] = ("rounding", "bias"),
    layers: Sequence[str] | None = None,
    validation_data: Data = None,
    transform: Transform = None,
    mask: MaskFunction = None,
    memory_budget: int = MEMORY_BUDGET,
    progress: bool = True,
    resume: PathLike | None = None,
) -> Any:
    """A better copy of the quantized model, with a `calibration_report`.

    `steps` may also have "scales", of weights, and "ranges", of activations. `layers` takes names
    and globs. Results are judged on `validation_data`, or else on samples held out from `data`.
    Activations and Hessians stay within `memory_budget` bytes. Finished layers go into the folder
    `resume`, from which a stopped run goes on. Under `torch.distributed`, every rank must call
    this, and each gets the same model.
    """
    steps = check_names("steps", steps)
    for step in steps:
        check_choice("Each of steps", step, STEPS)
    workspace = Workspace(float_model, quantized_model, mask, memory_budget)
    with workspace.loaded(data, validation_data, transform, [Side.CHOOSE]):
        check_is_quantized(workspace)
        options = {"steps": sorted(steps), "layers": layers, "budget": memory_budget}
        journal, start = Journal(resume, workspace, **options), workspace.start
        placement, rows = calibrated(workspace, start, steps, layers, journal, progress)
        result = workspace.model(placement, keeps_kind=True)
        runs = {start: workspace.calling(quantized_model), placement: workspace.calling(result)}
        kept, report = if_better(workspace, runs, rows)
        result = result if kept is placement else workspace.model(kept, keeps_kind=True)
    warn_if_few(report.summary, "validation_data", "_after")
    vars(result)["calibration_report"] = report
    return result


def calibrated(
    workspace: Workspace,
    placement: Placement,
    steps: Collection[str],
    layers: Sequence[str] | None,
    journal: Journal,
    progress: bool,
) -> tuple[Placement, list[Row]]:
    """It only makes changes that the quantized model's toolkit can store."""
    pipeline, rows, range_rows = Pipeline(workspace, placement, layers), list[Row](), list[Row]()
    journal = journal.within(workspace.program(placement))
    if "ranges" in steps:
        chosen = None if layers is None else pipeline.names
        work = functools.partial(better_ranges, workspace, placement, chosen, progress)
        grids, range_rows, fitted = journal.keep("", work)
        held_out = workspace.samples.on(Side.CHOOSE, Side.JUDGE)  # A resumed run learns it here.
        workspace.samples.note_fitted([x for x in held_out if x.digests[0] in fitted])
        placement = placement.then(Edit([Entry(name, grid) for name, grid in grids.items()]))
        pipeline = Pipeline(workspace, placement, layers)
    layer_steps = [step for name, step in LAYER_STEPS.items() if name in steps]
    with workspace.store.reserving(pipeline.bytes_needed):
        if "scales" in steps:
            pipeline.augment()
        for name in ranks.with_progress(
            pipeline.names * bool(layer_steps), "Calibrating", progress
        ):
            rows += pipeline.fit_layer(name, layer_steps, journal)
    fitted_on = placement.history.fitted_on | workspace.samples.fitted()
    is_calibrated = placement.history.is_calibrated or bool(layer_steps)
    edit = Edit(layers=pipeline.blocks)
    return placement.then(edit, fitted_on=fitted_on, is_calibrated=is_calibrated), rows + range_rows


def calibrated_if_better(
    workspace: Workspace, placement: Placement, journal: Journal, progress: bool
) -> tuple[Placement, Report]:
    """New scales and ranges cost time, and pay where bits are few."""
    grids = [(x.role, x.quantizer.grid) for x in workspace.program(placement).quantizers.values()]
    narrow = {role for role, grid in grids if grid and grid.bits < 7}
    extra = {"activation": "ranges", "weight": "scales"}
    steps = [*(step for role, step in extra.items() if role in narrow), "rounding", "bias"]
    better, rows = calibrated(workspace, placement, steps, None, journal, progress)
    return if_better(workspace, {x: workspace.replaying(x) for x in (placement, better)}, rows)


def if_better(
    workspace: Workspace, runs: dict[Placement, Run], rows: list[Row]
) -> tuple[Placement, Report]:
    """The second placement, unless its outputs are worse than the first's. Also the report."""
    (old, new), samples = runs, workspace.samples
    batches = samples.validation_batches(Side.CHOOSE)
    before, after = (workspace.score(run, batches) for run in runs.values())
    outputs = ((x, y.node) for x in workspace.routes for y in x.quantized.outputs.values())
    chooses_rows = any(node in route.routed for route, node in outputs)
    if any(ranks.gather(chooses_rows)) or before.sqnr is None or after.sqnr is None:
        is_worse = _last_layers_noise(workspace, new) > _last_layers_noise(workspace, old)
    else:
        is_worse = after.is_worse_than(before)
    if is_worse:
        new, after, rows = old, before, list(map(undone, rows))
    summary = before.summary("_before") | after.summary("_after") | samples.measured_on(Side.CHOOSE)
    return new, Report(rows, workspace.routes[0].skipped, **summary)


def _last_layers_noise(workspace: Workspace, placement: Placement) -> float:
    """Where the outputs cannot be compared, as a detector's often cannot, its heads can."""
    meters: dict[str, SQNRMeter] = defaultdict(SQNRMeter)
    for batch in workspace.samples.validation_batches(Side.CHOOSE):
        models = workspace.pair(placement, workspace.route(batch))
        first, second = models.start(batch.load())
        pairs = {pair.quantized.node: pair for pair in models.pairs.values() if not pair.routed}
        for node in wiring.last_layers(models.quantized.tape, pairs):
            reference, block = pairs[node].blocks()
            y = models.reference.output(first, pairs[node].reference.node)
            actual = models.quantized.output(second, node)
            if y is not None and actual is not None and y.shape == actual.shape:
                expected = reference.after_layer(y.to(actual))
                meters[node.name].add(block.after_layer(actual), expected)
    return sum(ranks.gather(sum(x.noise / (x.signal or 1.0) for x in meters.values())))
