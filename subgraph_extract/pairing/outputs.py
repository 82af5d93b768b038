"""How far a model's outputs are from the float model's, each by a measure that is fair to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..graph import ops
from ..graph.cut import port_names
from ..graph.node import Depends, Node, Tape
from ..matching import chain
from .positions import counted
from .sqnr import SQNRMeter

_KEEP_LOGITS = ops.RESHAPES | ops.CASTS | ops.COPIES | ops.DROPOUTS | ops.QUANTIZERS
_KEEP_LOGITS |= {"add", "mul", "div", "masked_fill", "getitem", "log_softmax", "mean"}
_KEEP_LOGITS |= {"adaptive_avg_pool2d", "avg_pool2d"}


class Output(NamedTuple):
    node: Node
    is_logits: bool
    has_channels: bool
    """Whether its last axis is one of features, and not of positions."""

    def counted(self, y: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None and y.dim() == mask.dim() + 1 and y[:, 0].shape == mask.shape:
            return counted(y, mask, -1 if y.shape[:-1] == mask.shape else 1)
        return counted(y if self.has_channels else y.unsqueeze(-1), mask)


def outputs_of(tape: Tape) -> dict[str, Output]:
    """Those that depend on the data, by name."""
    names = port_names("output", tape.calls[""].output_names or [""] * len(tape.outputs))
    features = {node.shape for node in tape.nodes if node.kind == "linear"}
    return {
        name: Output(
            node, _is_logits(name, node), len(node.shape or ()) > 2 or node.shape in features
        )
        for name, node in zip(names, tape.outputs, strict=True)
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
    while node is not None and node.kind in _KEEP_LOGITS:
        node = chain.activation_of(node)
    return node is not None and (
        node.kind == "linear" or (node.kind in ops.LAYERS and len(shape) == 2)
    )


@dataclass
class _Tally:
    meter: SQNRMeter = field(default_factory=SQNRMeter)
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
        if self.choices:
            figures["agreement"] = self.agreeing / self.choices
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

    def summary(self, suffix: str = "") -> dict[str, Any]:
        """The worst of each figure, and then each output's own."""
        figures = self.figures()
        worst: dict[str, Any] = {"output_sqnr": self.sqnr}
        for key, pick in (("agreement", min), ("kl", max)):
            if values := [x[key] for x in figures.values() if key in x]:
                worst[key] = pick(values)
        return {key + suffix: value for key, value in (worst | {"outputs": figures}).items()}
