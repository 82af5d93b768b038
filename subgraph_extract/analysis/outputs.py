"""How far a model's outputs are from the float model's, each by a measure that is fair to it."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from scipy import stats
from torch import Tensor

from ..errors import ExtractionError
from ..ir import chain, ops
from ..ir.cut import port_names
from ..ir.node import Depends, Node, Tape
from .parts import parts_of
from .positions import counted
from .sqnr import SQNRMeter

KEEP_LOGITS = ops.RESHAPES | ops.CASTS | ops.COPIES | ops.DROPOUTS | ops.QUANTIZERS
KEEP_LOGITS |= {"add", "mul", "div", "masked_fill", "getitem", "log_softmax", "mean"}
KEEP_LOGITS |= {"adaptive_avg_pool2d", "avg_pool2d"}


class Output(NamedTuple):
    node: Node
    position: int
    """Among all the tensors that the model returns."""
    is_logits: bool
    has_channels: bool
    """Whether its last axis is one of features, and not of positions."""

    def counted(self, y: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None and y.dim() == mask.dim() + 1 and y[:, 0].shape == mask.shape:
            return counted(y, mask, -1 if y.shape[:-1] == mask.shape else 1)
        return counted(y if self.has_channels else y.unsqueeze(-1), mask)


def are_probabilities(y: Tensor) -> bool:
    return bool(((y >= 0) & (y <= 1)).all())


def outputs_of(tape: Tape) -> dict[str, Output]:
    """Those that depend on the data, by name."""
    names = port_names("output", tape.calls[""].output_names or [""] * len(tape.outputs))
    features = {node.shape for node in tape.nodes if node.kind == "linear"}
    return {
        name: Output(
            node,
            position,
            _is_logits(name, node),
            len(node.shape or ()) > 2 or node.shape in features,
        )
        for position, (name, node) in enumerate(zip(names, tape.outputs, strict=True))
        if node.depends is Depends.DATA
    }


def _is_logits(name: str, output: Node) -> bool:
    """It is called so, or has no name and comes straight from a layer, a row for each choice."""
    shape = output.shape or ()
    if len(shape) < 2 or shape[-1] < 2:
        return False
    if "logits" in name or not name.startswith("output"):
        return "logits" in name and len(shape) <= 3
    node: Node | None = output
    while node is not None and node.kind in KEEP_LOGITS:
        node = chain.activation_of(node)
    return node is not None and (
        node.kind == "linear" or (node.kind in ops.LAYERS and len(shape) == 2)
    )


@dataclass
class _Tally:
    meter: SQNRMeter = field(default_factory=SQNRMeter)
    parts: dict[int, SQNRMeter] = field(default_factory=dict)
    """Largest first, where it has parts that differ in scale."""
    choices: int = 0
    agreeing: int = 0
    divergence: float | None = None
    is_float: bool = True
    note: str = ""

    def add(
        self, output: Output, actual: Tensor | None, expected: Tensor, mask: Tensor | None
    ) -> None:
        self.is_float = expected.is_floating_point()
        if actual is None or actual.shape != expected.shape:
            self.note = "not comparable: the two models give it different shapes"
            return
        if not expected.numel():
            return
        actual, expected = (y.to(actual.device) for y in (actual, expected))
        if not self.is_float:
            actual, expected = (output.counted(y, mask) for y in (actual, expected))
            self._choose(actual, expected)
            return
        self.meter.add(output.counted(actual, mask), output.counted(expected, mask))
        for number, part in enumerate(parts_of(expected)):
            alone = (output.counted(y.where(part, 0), mask) for y in (actual, expected))
            self.parts.setdefault(number, SQNRMeter()).add(*alone)
        if output.is_logits:
            ours, theirs = (counted(y, mask).float().log_softmax(-1) for y in (actual, expected))
            self._choose(ours.argmax(-1), theirs.argmax(-1))
            terms = (theirs.exp() * (theirs - ours)).masked_fill_(theirs.isneginf(), 0)
            self.divergence = (self.divergence or 0.0) + float(terms.sum())

    def _choose(self, actual: Tensor, expected: Tensor) -> None:
        self.choices += expected.numel()
        self.agreeing += int((actual == expected).sum())

    def absorb(self, other: _Tally) -> None:
        self.meter += other.meter
        for number, meter in other.parts.items():
            self.parts[number] = self.parts.get(number, SQNRMeter()) + meter
        self.choices += other.choices
        self.agreeing += other.agreeing
        if other.divergence is not None:
            self.divergence = (self.divergence or 0.0) + other.divergence
        self.is_float, self.note = other.is_float, self.note or other.note

    def figures(self) -> dict[str, Any]:
        seen = self.meter.signal or self.meter.noise or self.choices
        if note := self.note or ("" if seen else "not comparable: it is empty or zero in both"):
            return {"sqnr": None, "note": note}
        figures: dict[str, Any] = {"sqnr": self.meter.sqnr if self.is_float else None}
        if self.parts:
            figures["worst_part_sqnr"] = min(meter.sqnr for meter in self.parts.values())
        if self.choices:
            figures |= counted_agreement(self.agreeing, self.choices)
        if self.divergence is not None:
            figures["kl"] = self.divergence / self.choices
        return figures


class OutputMeter:
    def __init__(self, parts: Iterable[OutputMeter] = ()) -> None:
        self._tallies: dict[str, _Tally] = defaultdict(_Tally)
        for part in parts:
            for name, tally in part._tallies.items():
                self._tallies[name].absorb(tally)

    def add(
        self,
        outputs: dict[str, Output],
        actual: list[Tensor],
        expected: list[Tensor],
        mask: Tensor | None,
    ) -> None:
        """`outputs` describes what was `expected`."""
        given: list[Any] = actual if len(actual) == len(expected) else [None] * len(expected)
        for (name, output), y, truth in zip(outputs.items(), given, expected, strict=True):
            self._tallies[name].add(output, y, truth, mask)

    def figures(self) -> dict[str, dict[str, Any]]:
        return {name: tally.figures() for name, tally in self._tallies.items()}

    @property
    def sqnr(self) -> float | None:
        """Of the worst output. `None` if that may be one that could not be compared."""
        if any(tally.note for tally in self._tallies.values()):
            return None
        return min(
            (x["sqnr"] for x in self.figures().values() if x["sqnr"] is not None), default=None
        )

    @property
    def worst_part_sqnr(self) -> float | None:
        """Of the worst part of any output. One that is all of one scale is its own only part."""
        if (whole := self.sqnr) is None:
            return None
        return min(whole, *(x.get("worst_part_sqnr", whole) for x in self.figures().values()))

    def is_worse_than(self, other: OutputMeter) -> bool:
        """By the worst part. Where that is the same, as when it is lost in both, by the whole."""
        ours, theirs = self.worst_part_sqnr, other.worst_part_sqnr
        if ours is None or theirs is None:
            return False
        return ours < theirs or (ours == theirs and self.sqnr < other.sqnr)  # type: ignore[operator]

    def summary(self, suffix: str = "") -> dict[str, Any]:
        """The worst of each figure, and then each output's own."""
        figures = self.figures()
        worst: dict[str, Any] = {"output_sqnr": self.sqnr, "worst_part_sqnr": self.worst_part_sqnr}
        if choices := [x for x in figures.values() if "agreement" in x]:
            least = min(choices, key=lambda x: x["agreement"])
            worst |= {key: value for key, value in least.items() if key.startswith("agreement")}
        if divergences := [x["kl"] for x in figures.values() if "kl" in x]:
            worst["kl"] = max(divergences)
        return {key + suffix: value for key, value in (worst | {"outputs": figures}).items()}


def check_finite(x: Tensor, batch: str, place: str) -> None:
    """One sample that overflows would void the figures of all the others."""
    if x.sum(dtype=torch.float32).isfinite():
        return
    if (bad := ~torch.atleast_1d(x).isfinite()).any():
        raise ExtractionError(
            f"Sample {int(bad.nonzero()[0, 0])} of {batch} gives NaN or infinity {place}: it may "
            f"overflow {str(x.dtype).removeprefix('torch.')}. Remove it, or check the data's scale."
        )


ENOUGH = 100


def counted_agreement(agreeing: int, count: int) -> dict[str, Any]:
    """With Wilson's 95% interval."""
    low, high = stats.binomtest(agreeing, count).proportion_ci(method="wilson")
    return {
        "agreement": agreeing / count,
        "agreement_count": count,
        "agreement_interval": [float(low), float(high)],
    }


def warn_if_few(summary: dict[str, Any], remedy: str, suffix: str = "") -> None:
    if (count := summary.get(f"agreement_count{suffix}", ENOUGH)) < ENOUGH:
        low, high = summary[f"agreement_interval{suffix}"]
        summary["warning"] = (
            f"Too few samples: the agreement is from {count}, so on new data it may be anything "
            f"from {low:.0%} to {high:.0%}. Pass {ENOUGH} or more as {remedy}."
        )
        warnings.warn(summary["warning"], stacklevel=2)
