"""What `recover` and `ship` aim at: the score to expect of a model, and the verdict on it.

Expectations guide the search, and come from the samples that choose. Verdicts are counted on those
that judge, which nothing else has seen.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..analysis.confidence import Ratio
from ..analysis.outputs import OutputMeter
from ..analysis.parts import split_parts
from ..analysis.samples import Batch, Side
from ..analysis.sqnr import SQNRMeter
from ..analysis.workspace import Run, Workspace
from ..errors import ExtractionError
from ..support import ranks
from ..support.models import clone, set_eval
from ..support.state import grad_mode, under

FIRST_RISK = 0.04
"""That the first bound is too high. The later ones share what that leaves of 5%."""
MARGIN = 0.85
"""The search aims at this share of the loss that is allowed, so that more samples would confirm."""
Pairs = list[tuple[Batch, list[Tensor]]]
"""Batches, each with a model's outputs."""


class Subject(NamedTuple):
    """A model or a file."""

    run: Run
    module: Callable[[], nn.Module]
    """Makes something for a user's metric to call."""


class Verdict(NamedTuple):
    word: str
    """"reached", "likely" or "missed"."""
    value: float
    least: float
    samples: int
    needed: int | None
    """How many samples would settle a likely one."""
    meter: OutputMeter
    drop: float | None = None
    """The bound that decides, where the target is a drop from the float model's score."""

    def summary(self) -> dict[str, Any]:
        facts = {"verdict": self.word, "reached": self.word == "reached"}
        facts |= {} if self.drop is None else {"drop_at_most": self.drop}
        return facts | {
            "score_after": self.value,
            "score_at_least": self.least,
            "samples_scored": self.samples,
            "samples_needed": self.needed,
        }

    def doubt(self) -> str:
        if self.word != "likely":
            return ""
        if not self.samples:
            return "none of the samples that judge has an object. Pass more that do"
        if self.needed is None:
            return "the count is so near the target that no number of samples is likely to show it"
        return f"too few samples to show it. That takes about {self.needed:,}, beside those to fit"


class Target:
    """A score is the least of some ratios, on a scale of the target's own. Higher is better."""

    name: str
    best = 1.0
    """The float model's own score."""
    rounds = 7
    """Of calibration, for `recover`."""

    def __init__(self, workspace: Workspace, goal: float) -> None:
        self.workspace, self.goal, self._verdicts = workspace, goal, 0

    @property
    def aim(self) -> float:
        return self.best - MARGIN * (self.best - self.goal)

    def excess(self, value: float) -> float:
        """The logarithm of how many times too large the error's power is for the aim, roughly."""
        allowed = max(self.best - self.aim, 1e-9)
        return 2 * math.log(max(self.best - value, allowed / 4) / allowed)

    def expect(self, subject: Subject) -> float:
        return self.count(subject, Side.CHOOSE)[0]

    def count(self, subject: Subject, side: Side) -> tuple[float, list[Ratio], OutputMeter]:
        pairs = self._pairs(subject, side)
        ratios, meter = (
            self._ratios(pairs),
            self.workspace.score(dict(pairs).__getitem__, dict(pairs)),
        )
        return min(self._scaled(x.value) for x in ratios), ratios, meter

    def judge(self, subject: Subject) -> Verdict:
        """Each call has a lower risk, as any of them could be the one to pass by chance."""
        risk = (0.05 - FIRST_RISK) / 2**self._verdicts if self._verdicts else FIRST_RISK
        self._verdicts += 1
        value, ratios, meter = self.count(subject, Side.JUDGE)
        least, samples = min(self._scaled(x.least(risk)) for x in ratios), len(ratios[0].terms)
        if least >= self.goal and self.workspace.samples.can_judge:
            return Verdict("reached", value, least, samples, None, meter)
        if not value >= self.goal:
            return Verdict("missed", value, least, samples, None, meter)
        counts: list[Any] = [x.samples_to_show(self._unscaled(self.goal), risk) for x in ratios]
        return Verdict(
            "likely", value, least, samples, None if None in counts else max(counts), meter
        )

    def allowing(self, value: float) -> str:
        """The target for which a model of this score would have been chosen."""
        return f"an agreement of {math.floor(1000 - 1000 * (1 - value) / MARGIN) / 1000}"

    def facts(self) -> dict[str, Any]:
        return {"target": f"{self.name} of {self.goal:.4g}", "task": None}

    def figures(self, value: float, meter: OutputMeter, suffix: str = "") -> dict[str, Any]:
        """Those of the outputs, where an agreement is that of the task."""
        return meter.summary(suffix) | (
            {f"agreement{suffix}": value} if self.name == "agreement" else {}
        )

    def _pairs(self, subject: Subject, side: Side) -> Pairs:
        return [(x, subject.run(x)) for x in self.workspace.samples.validation_batches(side)]

    def _ratios(self, pairs: Pairs) -> list[Ratio]:
        raise NotImplementedError

    def _scaled(self, ratio: float) -> float:
        return ratio

    def _unscaled(self, score: float) -> float:
        return score


class Sqnr(Target):
    """It must hold for each output, and for each part of one that differs in scale."""

    name = "output_sqnr"

    @property
    def aim(self) -> float:
        return self.goal - 10 * math.log10(MARGIN)

    def excess(self, value: float) -> float:
        return (self.aim - value) * math.log(10) / 10

    def allowing(self, value: float) -> str:
        return f"an output_sqnr of {math.floor(value - self.aim + self.goal)}"

    def _ratios(self, pairs: Pairs) -> list[Ratio]:
        found = defaultdict[Any, dict[str, tuple[float, float]]](dict)
        for key, sample, meter in ranks.joined([x for pair in pairs for x in self._meters(*pair)]):
            found[key][sample] = meter.signal, meter.noise
        if not found:
            raise ExtractionError(
                "The model gives no floats, and so has no SQNR. Aim at agreement."
            )
        return [Ratio.of_energies(list(terms.values())) for terms in found.values()]

    def _meters(self, batch: Batch, actual: list[Tensor]) -> Iterator[tuple[Any, str, SQNRMeter]]:
        expected = self.workspace.expected(batch)
        if [y.shape for y in actual] != [y.shape for y in expected]:
            raise ExtractionError("The two models' outputs cannot be compared. Pass a metric.")
        outputs = self.workspace.route(batch).reference.outputs.items()
        for (name, output), y, truth in zip(outputs, actual, expected, strict=True):
            if not (truth.is_floating_point() and truth.numel()):
                continue
            has_rows, y = truth.shape[:1] == (batch.size,), y.to(truth.device)
            parts = split_parts(y, truth)
            for number, pair in enumerate([(y, truth), *parts] if parts[1:] else parts):
                for row, sample in enumerate(batch.digests if has_rows else batch.digests[:1]):
                    rows, meter = slice(row, row + 1) if has_rows else ..., SQNRMeter()
                    mask = None if batch.mask is None else batch.mask[rows]
                    meter.add(*(output.counted(x[rows], mask) for x in pair))
                    yield (name, number), sample, meter

    def _scaled(self, ratio: float) -> float:
        """Within what JSON can hold."""
        return 10 * math.log10(min(max(ratio, 1e-30), 1e30))

    def _unscaled(self, score: float) -> float:
        return 10 ** (score / 10)


class Metric(Target):
    """The user's own, on their own data. It has no bound, and so needs no margin."""

    name, rounds = "metric", 5

    def __init__(self, workspace: Workspace, metric: Callable[[Any], float], drop: float) -> None:
        self.metric, self.values = metric, dict[Any, float]()
        self.best = self._call(workspace.reference.model)
        super().__init__(workspace, self.best - drop)

    @property
    def aim(self) -> float:
        return self.goal

    def expect(self, subject: Subject) -> float:
        if subject.module not in self.values:
            self.values[subject.module] = self._call(subject.module())
        return self.values[subject.module]

    def count(self, subject: Subject, side: Side) -> tuple[float, list[Ratio], OutputMeter]:
        batches = self.workspace.samples.validation_batches(side)
        return self.expect(subject), [], self.workspace.score(subject.run, batches)

    def judge(self, subject: Subject) -> Verdict:
        value, _, meter = self.count(subject, Side.JUDGE)
        return Verdict("reached" if value >= self.goal else "missed", value, value, 0, None, meter)

    def allowing(self, value: float) -> str:
        return f"a max_drop of {1.01 * (self.best - value):.3g}"

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"float_metric": self.best, "metric_calls": 1 + len(self.values)}

    @under(grad_mode(False))
    def _call(self, model: nn.Module) -> float:
        """It gets a copy, which it may change."""
        set_eval(list((copy := clone(model)).modules()))
        value = self.metric(copy)
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if math.isnan(number):
            raise ExtractionError(f"metric must return one number, and it gave {value!r}.")
        return ranks.gather(number)[0]
