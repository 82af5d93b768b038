"""What a score is at the least on new data, from one term for each sample.

The bound is a quantile of the Bayesian bootstrap, with one more sample that is as bad as any may be
(Gaffke, 2005). For a count of successes, that is Clopper and Pearson's exact bound.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_DRAWS, _MOST_SAMPLES, _RARE = 4000, 10**6, 0.01


@dataclass(frozen=True)
class Ratio:
    """The sum of the samples' first terms over that of their second. A mean has ones there."""

    terms: np.ndarray
    worst: Callable[[float], tuple[float, float]]
    """The terms of a sample that is as bad as one may be, when so many have been seen."""

    @staticmethod
    def mean(scores: list[float], floor: float) -> "Ratio":
        """No score can be below `floor`."""
        return Ratio(np.stack([scores, np.ones(len(scores))], 1), lambda _: (floor, 1.0))

    @staticmethod
    def of_energies(pairs: list[tuple[float, float]]) -> "Ratio":
        """Signals and noises. Clipping can ruin a rare sample, which few samples would not show.

        So the worst is a lost one at first. It moves towards the noisiest that was seen, in
        decibels, with the chance that a rare one was among those.
        """
        signals, noises = (terms := np.array(pairs)).T
        lost, seen = max(signals.mean(), noises.max()), noises.max()
        return Ratio(
            terms, lambda count: (0.0, seen and seen * (lost / seen) ** (1 - _RARE) ** count)
        )

    @property
    def value(self) -> float:
        top, bottom = self.terms.sum(0)
        return float(top / bottom) if bottom else math.inf

    def least(self, risk: float, repeats: float = 1.0) -> float:
        """It is too high with a chance of `risk`. With `repeats`, if there were so many times the
        samples, and all were like these.
        """
        if not len(self.terms):
            return self.worst(0)[0]
        if not math.isfinite(self.value) or not np.isfinite(self.terms).all():
            return self.value
        terms, counts = np.unique(self.terms, axis=0, return_counts=True)
        shapes, generator = np.append(repeats * counts, 1), np.random.default_rng(0)
        weights = generator.standard_gamma(shapes, (_DRAWS, len(shapes)))
        tops, bottoms = (weights @ np.vstack([terms, self.worst(repeats * counts.sum())])).T
        return min(float(np.quantile(tops / bottoms, risk)), self.value)

    def samples_to_show(self, goal: float, risk: float) -> int | None:
        """If the score stays as it is. `None` if no number that one could have would do."""
        count, low, high = len(self.terms), 1.0, _MOST_SAMPLES / max(len(self.terms), 1)
        if self.least(risk, high) < goal:
            return None
        while high > 1.05 * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.least(risk, middle) < goal else (low, middle)
        return math.ceil(count * high)
