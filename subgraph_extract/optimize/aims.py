"""The arguments that name a target. They are checked at once, before any data is read."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..analysis.positions import MaskFunction, mask_of
from ..analysis.samples import batch_of
from ..analysis.tasks import check_task
from ..analysis.workspace import Workspace
from ..errors import ExtractionError
from ..support.data import Transform, items_of
from ..support.inputs import Data
from .agreement import Accuracy, Agreement
from .targets import Metric, Sqnr, Target


@dataclass
class Aim:
    agreement: Any = None
    output_sqnr: Any = None
    metric: Callable[[Any], float] | None = None
    max_drop: Any = None
    task: Any = None
    labels: dict[str, int] = field(default_factory=dict)
    """By the digest of each sample that has been read."""

    def __post_init__(self) -> None:
        if self.metric is not None and self.max_drop is None:
            raise ExtractionError("metric needs max_drop: how far that score may fall.")
        if sum(x is not None for x in (self.agreement, self.output_sqnr, self.max_drop)) != 1:
            raise ExtractionError("Name one target: agreement, output_sqnr, or max_drop.")
        if not (self.metric is None or callable(self.metric)):
            raise ExtractionError(
                "metric must be a function, which takes a model and gives a score."
            )
        check_task(self.task)
        if self.task not in (None, "classes" if self.needs_labels else None) and not self.agreement:
            raise ExtractionError("task says what agreement means. Name that target, or no task.")
        _check("agreement", self.agreement, "a share above 0, up to 1, such as 0.95", 1e-9, 1)
        _check("output_sqnr", self.output_sqnr, "a number of decibels, such as 30", -300, 300)
        if self.needs_labels:
            _check("max_drop", self.max_drop, "a share below 1, such as 0.01", 0, 1 - 1e-9)
        _check("max_drop", self.max_drop, "0 or more, in the metric's own units", 0, math.inf)

    @property
    def needs_labels(self) -> bool:
        return self.max_drop is not None and self.metric is None

    def inputs(
        self, data: Data, transform: Transform, mask: MaskFunction
    ) -> tuple[Data, Transform]:
        """The data and its transform, without any labels. Those are noted as it is read."""
        if data is None or not self.needs_labels:
            return data, transform
        return self._unlabelled(data, transform, mask), None

    def target(self, workspace: Workspace) -> Target:
        if self.agreement is not None:
            return Agreement(workspace, self.agreement, self.task)
        if self.output_sqnr is not None:
            return Sqnr(workspace, self.output_sqnr)
        if self.metric is not None:
            return Metric(workspace, self.metric, self.max_drop)
        return Accuracy(workspace, self.max_drop, self.labels)

    def _unlabelled(self, data: Data, transform: Transform, mask: MaskFunction) -> Iterator[Any]:
        for item in items_of(data):
            given = item if transform is None else transform(item)
            inputs, labels = _parted(given) or (given, (_parted(item) or (None, None))[1])
            digests = (
                batch_of(inputs, "", mask_of(inputs, mask)).digests if labels is not None else ()
            )
            if not digests or (classes := torch.as_tensor(labels).flatten()).shape != (
                len(digests),
            ):
                raise ExtractionError(
                    "max_drop without a metric is of top-1 accuracy, and needs batches of "
                    "(input, label), with one class number for each sample. Several inputs go in a "
                    "tuple or a dict there. Without labels, aim at agreement."
                )
            self.labels |= zip(digests, classes.long().tolist(), strict=True)
            yield inputs


def _parted(item: Any) -> tuple[Any, Any] | None:
    """Its inputs and its labels."""
    for name in (x for x in ("labels", "label") if isinstance(item, Mapping) and x in item):
        return {key: x for key, x in item.items() if key != name}, item[name]
    return (item[0], item[1]) if isinstance(item, list | tuple) and len(item) == 2 else None


def _check(name: str, value: Any, what: str, low: float, high: float) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if value is not None and not (is_number and low <= value <= high):
        raise ExtractionError(f"{name} must be {what}, not {value!r}.")
