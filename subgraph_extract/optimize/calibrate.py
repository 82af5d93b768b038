"""Mends a quantized model, layer after layer, against its float twin."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tqdm.auto import tqdm

from ..analysis.agreement import warn_if_few
from ..analysis.model_pair import TraceCache
from ..analysis.positions import MaskFunction
from ..analysis.samples import Samples
from ..errors import check_choice, check_names
from ..extract.extraction import source_of
from ..report import Report, Row
from ..support import ranks
from ..support.data import Transform, batches
from ..support.files import PathLike
from ..support.inputs import Data, Inputs, Model
from ..support.memory import on_out_of_memory
from ..support.models import device_of
from ..support.state import measuring
from ..support.store import Store
from .journal import Journal
from .judge import judge
from .layer_steps import LAYER_STEPS, STEPS, Ranges, Scales
from .pipeline import Pipeline
from .rows import undone

T = TypeVar("T")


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
    memory_budget: int = 2**31,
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
    reference = source_of(float_model)
    given = None if validation_data is None else batches(reference, validation_data, transform)
    options = mask, memory_budget, progress, resume
    fitted = batches(reference, data, transform)
    result = calibrated(float_model, quantized_model, fitted, given, steps, layers, *options)
    warn_if_few(result.calibration_report.summary, "validation_data", "_after")
    return result


def calibrated(
    float_model: Model,
    quantized_model: Model,
    data: Iterator[Inputs],
    validation: Iterator[Inputs] | None,
    steps: Sequence[str],
    layers: Sequence[str] | None,
    mask: MaskFunction,
    memory_budget: int,
    progress: bool,
    resume: PathLike | None,
) -> Any:
    """`calibrate`, on batches that were checked."""
    with loading(float_model, quantized_model, mask, memory_budget) as samples:
        layer_steps = [step for name, step in LAYER_STEPS.items() if name in steps]
        samples.load(data, validation, augment=Scales in layer_steps)
        pipeline, rows = Pipeline(samples, layers, memory_budget), list[Row]()
        options = {"steps": sorted(steps), "layers": pipeline.names, "budget": memory_budget}
        journal, range_rows = Journal(resume, samples, **options), list[Row]()
        if Ranges.name in steps:
            ranges = Ranges(samples, None if layers is None else pipeline.names)
            grids, range_rows = journal.keep("", ranges.solve)
            pipeline.take_grids(grids)
        for name in with_progress(pipeline.names if layer_steps else [], "Calibrating", progress):
            rows += pipeline.fit_layer(name, layer_steps, journal)
        rows = [pipeline.labelled(row) for row in rows + range_rows]
        pipeline.write(result := samples.copy_of(quantized_model))
        before, after, helps = judge(samples, result)
        if not helps:
            result, after, rows = samples.copy_of(quantized_model), before, list(map(undone, rows))
    summary = before.summary("_before") | after.summary("_after") | samples.measured_on()
    vars(result)["calibration_report"] = Report(rows, pipeline.routes[0].skipped, **summary)
    return result


@contextlib.contextmanager
def loading(
    float_model: Model, quantized_model: Model, mask: MaskFunction, budget: int
) -> Iterator[Samples]:
    reference, quantized = source_of(float_model), source_of(quantized_model)
    with ranks.together(device_of(quantized)), Store(budget) as store:
        yield Samples(TraceCache(reference, quantized), store, mask)


def with_progress(items: list[T], title: str, shown: bool, unit: str = "layer") -> Iterable[T]:
    return tqdm(items, title, unit=unit, disable=not shown or ranks.rank() > 0)
