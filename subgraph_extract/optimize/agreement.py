"""The targets that score each sample by a task: agreement with float, and accuracy on labels."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from scipy import stats
from torch import Tensor

from ..analysis.confidence import Ratio
from ..analysis.samples import Batch, Side, first_samples
from ..analysis.tasks import Task, by_sample, task_for
from ..analysis.workspace import Workspace
from ..errors import ExtractionError
from ..support import ranks
from ..support.trees import tensors_in
from . import margins
from .targets import FIRST_RISK, MARGIN, Pairs, Subject, Target, Verdict

_SEEN_SAMPLES = 64
"""The float results from which a task learns its conventions."""


class Agreement(Target):
    name = "agreement"

    def __init__(self, workspace: Workspace, goal: float, task: Any) -> None:
        super().__init__(workspace, goal)
        self._known = workspace.samples.on(Side.CHOOSE) + workspace.samples.on(Side.FIT)
        seen = [y for x in first_samples(self._known, _SEEN_SAMPLES) for y in self._truths(x)]
        self.task: Task = task_for(task, workspace.routes[0].reference.tape, ranks.gather(seen)[0])
        truths = (y for batch in workspace.samples.batches for y in self._truths(batch))
        if not any(ranks.gather(any(self.task.score(y, y, None) is not None for y in truths))):
            raise ExtractionError(
                f"The model finds no object in this data, so {self.task.name!r} has nothing to "
                "compare. An object needs a score over 0.5, or another class than the background. "
                "Pass samples that have some, or a task of your own."
            )

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"task": self.task.name, "outputs_not_scored": self.task.ignored}

    def excess(self, value: float) -> float:
        """One minus a cosine is a power already."""
        return super().excess(value) / (2 if self.task.name == "embeddings" else 1)

    def expect(self, subject: Subject) -> float:
        """The margins say nothing of an error that is no noise, so a clear count overrules them."""
        pairs = self._pairs(subject, Side.CHOOSE)
        (ratio,) = self._ratios(pairs)
        if self.task.logits is None:
            return self._scaled(ratio.value)
        both = [(self._logits(x, self.workspace.expected(x)), self._logits(x, y)) for x, y in pairs]
        expected, actual = (torch.cat(side) for side in zip(*ranks.joined(both), strict=True))
        hits = margins.expected_hits(*self._rivals, expected, actual)
        spread = stats.binom.interval(0.99, len(ratio.terms), hits)[1] - hits * len(ratio.terms)
        return min(self._foreseen(hits), self._scaled(ratio.value) + 2 * spread / len(ratio.terms))

    def _foreseen(self, hits: float) -> float:
        return hits

    @functools.cached_property
    def _rivals(self) -> tuple[Tensor, Tensor]:
        """Of all samples that do not judge: the best logits, and the place of the one to win."""
        found = [(self._logits(x, self.workspace.expected(x)), x) for x in self._known]
        wanted = ranks.joined([(y, self._classes(y, batch)) for y, batch in found])
        scores, classes = (torch.cat(side) for side in zip(*wanted, strict=True))
        logits, numbers = margins.rivals(scores)
        is_wanted = numbers == classes[:, None]
        return logits, is_wanted.int().argmax(1).where(is_wanted.any(1), -1)

    def _classes(self, logits: Tensor, batch: Batch) -> Tensor:
        return logits.topk(min(margins.RIVALS, logits.shape[1])).indices[:, 0]

    def _logits(self, batch: Batch, outputs: list[Tensor]) -> Tensor:
        assert self.task.logits is not None
        y = tensors_in(self.workspace.result(batch, outputs))[self.task.logits]
        return y.reshape(len(y), -1)

    def _truths(self, batch: Batch) -> list[Any]:
        return by_sample(self.workspace.result(batch, self.workspace.expected(batch)), batch.size)

    def _ratios(self, pairs: Pairs) -> list[Ratio]:
        found = dict(ranks.joined([x for pair in pairs for x in self._scores(*pair)]))
        scores = [x for x in found.values() if x is not None]
        low = min(scores, default=0.0)
        return [Ratio.mean(scores, 0.0 if low >= 0 else min(2 * low, -1.0))]

    def _scaled(self, ratio: float) -> float:
        """With no sample to score, nothing was lost."""
        return min(ratio, 1.0)

    def _scores(self, batch: Batch, actual: list[Tensor]) -> Iterator[tuple[str, float | None]]:
        truths, results = (
            self._truths(batch),
            by_sample(self.workspace.result(batch, actual), batch.size),
        )
        masks = (
            [None] * batch.size if batch.mask is None else by_sample(batch.mask.cpu(), len(truths))
        )
        for sample, truth, result, mask in zip(batch.digests, truths, results, masks, strict=False):
            yield sample, self.task.score(truth, result, mask)


class Accuracy(Agreement):
    """Top-1, against labels. The bound is on each sample's difference from the float model."""

    name = "accuracy"

    def __init__(self, workspace: Workspace, drop: float, labels: Mapping[str, int]) -> None:
        super().__init__(workspace, 0.0, "classes")
        if self.task.logits is None:
            raise ExtractionError("max_drop needs one output of class scores, or else a metric.")
        self.labels, samples = labels, workspace.samples
        self.best = self._accuracy(samples.validation_batches())
        self.goal, self._drop = self.best - drop, drop
        classes = self._logits(first := self._known[0], workspace.expected(first)).shape[1]
        if not 0 <= min(labels.values()) <= max(labels.values()) < classes:
            raise ExtractionError(f"The labels must be classes from 0 to {classes - 1}.")
        if (accuracy := self._accuracy(samples.batches)) <= 1 / classes + 0.02:
            raise ExtractionError(
                f"The float model gets {accuracy:.0%} of these labels right, which is chance. "
                "Number them as its classes are, or aim at agreement."
            )

    def judge(self, subject: Subject) -> Verdict:
        """The float model's accuracy is only counted too, so the accuracy needs its own bound."""
        verdict = super().judge(subject)
        hits = round(verdict.value * verdict.samples)
        least = Ratio.mean([1.0] * hits + [0.0] * (verdict.samples - hits), 0.0).least(FIRST_RISK)
        return verdict._replace(least=least, drop=self.best - verdict.least)

    def allowing(self, value: float) -> str:
        return f"a max_drop of {math.ceil(1000 * (self.best - value) / MARGIN) / 1000}"

    def facts(self) -> dict[str, Any]:
        target = f"max_drop of {self._drop:.4g}"
        return super().facts() | {"target": target, "float_accuracy": self.best}

    def _foreseen(self, hits: float) -> float:
        return self.best + hits - float((self._rivals[1] == 0).float().mean())

    def _classes(self, logits: Tensor, batch: Batch) -> Tensor:
        return torch.tensor([self.labels[sample] for sample in batch.digests])

    def _hits(self, batch: Batch, outputs: list[Tensor]) -> Tensor:
        logits = self._logits(batch, outputs)
        return (logits.argmax(1) == self._classes(logits, batch)).double()

    def _accuracy(self, batches: list[Batch]) -> float:
        hits = ((x.digests, self._hits(x, self.workspace.expected(x)).tolist()) for x in batches)
        found = dict(ranks.joined([x for pair in hits for x in zip(*pair, strict=True)]))
        return sum(found.values()) / len(found)

    def _ratios(self, pairs: Pairs) -> list[Ratio]:
        gains = (
            (x, self._hits(x, y) - self._hits(x, self.workspace.expected(x))) for x, y in pairs
        )
        found = [pair for x, gain in gains for pair in zip(x.digests, gain.tolist(), strict=True)]
        return [Ratio.mean(list(dict(ranks.joined(found)).values()), -1.0)]

    def _scaled(self, ratio: float) -> float:
        return self.best + ratio

    def _unscaled(self, score: float) -> float:
        return score - self.best
