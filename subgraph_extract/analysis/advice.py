"""Tries a change on the model as it is, before a report advises it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..ir.find_quantizer import unrounded
from ..report import Row
from ..support.inputs import Inputs
from .model_pair import ModelPair
from .outputs import OutputMeter
from .probing import key_of
from .replay import Replay

LEAST_GAIN = 0.1
"""In decibels. Less is chance."""


class Sample(NamedTuple):
    models: ModelPair
    inputs: Inputs
    label: str
    mask: Tensor | None


def try_switching_off(rows: list[Row], samples: list[Sample]) -> None:
    """Gives each row its `gain`. One that gains nothing loses its `remedy`."""
    meters: dict[str | None, OutputMeter] = defaultdict(OutputMeter)
    for models, inputs, label, mask in samples:
        expected = models.float_outputs(inputs, label)
        for name in (None, *(row["name"] for row in rows)):
            actual = _without(models, name)(models.inputs(inputs)[1])
            meters[name].add(models.reference.outputs, actual, expected, mask)
    before = meters[None].worst_part_sqnr
    for row in rows:
        if before is not None and (after := meters[row["name"]].worst_part_sqnr) is not None:
            row["gain"] = 0.0 if after == before else after - before
            row["remedy"] = row["remedy"] if row["gain"] >= LEAST_GAIN else ""


def _without(models: ModelPair, name: str | None) -> Replay:
    def on_activation(other: str, x: Tensor, quantize: Callable[[], Tensor]) -> Tensor:
        return x.clone() if other == name else quantize()

    match, arguments = models.programs[1].quantizers.get(name or ""), dict[Any, Any]()
    for user, used in match.uses if match else ():
        if (key := key_of(user, used)) is not None:
            arguments[user] = {key: unrounded(used)}
    return models.quantized.overridden(arguments, on_activation)
