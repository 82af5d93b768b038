"""Mends a quantized model, layer after layer, against its float twin."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tqdm.auto import tqdm

from ..errors import check_choice, check_names
from ..extraction import source_of
from ..pairing.model_pair import TraceCache
from ..pairing.positions import MaskFunction
from ..report import Report, Row
from ..support import ranks
from ..support.data import Transform, batches
from ..support.memory import on_out_of_memory
from ..support.models import device_of
from ..support.state import measuring
from ..support.types import Data, Model
from .judge import judge
from .pipeline import Pipeline
from .rows import undone
from .samples import Samples
from .steps import LAYER_STEPS, STEPS, Ranges, Scales
from .store import Store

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
) -> Any:
    """A better copy of the quantized model, with a `calibration_report`.

    `steps` may also have "scales", of weights, and "ranges", of activations. `layers` takes names
    and globs. Results are judged on `validation_data`, or else on samples held out from `data`.
    Activations and Hessians stay within `memory_budget` bytes. Under `torch.distributed`, every
    rank must call this, and each gets the same model.
    """
    steps = check_names("steps", steps)
    for step in steps:
        check_choice("Each of steps", step, STEPS)
    reference = source_of(float_model)
    with loading(float_model, quantized_model, mask, memory_budget) as samples:
        given = None if validation_data is None else batches(reference, validation_data, transform)
        layer_steps = [step for name, step in LAYER_STEPS.items() if name in steps]
        samples.load(batches(reference, data, transform), given, augment=Scales in layer_steps)
        pipeline, rows = Pipeline(samples, layers, memory_budget), list[Row]()
        range_rows: list[Row] = []
        if Ranges.name in steps:
            grids, range_rows = Ranges(samples, None if layers is None else pipeline.names).solve()
            pipeline.take_grids(grids)
        for name in with_progress(pipeline.names if layer_steps else [], "Calibrating", progress):
            rows += pipeline.fit_layer(name, layer_steps)
        rows += range_rows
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
