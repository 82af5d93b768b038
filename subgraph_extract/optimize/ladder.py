"""Finds the lowest rung that is accurate enough, on a ladder whose rungs each have less error."""

import math
from collections.abc import Sequence

_SAFETY, _LEAST_MISS = 0.2, 0.3
"""As logarithms: how far below the allowed error a try aims, and how far above it a miss is."""


class Ladder:
    """`noises` are the foreseen errors. `excesses` has what the rungs that were tried measured:
    the logarithm of how many times too large their error was.
    """

    def __init__(self, noises: Sequence[float]) -> None:
        self.noises = [math.log(max(x, noises[0] * 1e-6, 1e-30)) for x in noises]
        self.excesses: dict[int, float] = {}

    @property
    def top(self) -> int:
        return len(self.noises) - 1

    def note_miss(self, rung: int) -> None:
        """Of a verdict. Its score is not used, as the samples that judge must not choose."""
        self.excesses[rung] = max(self.excesses[rung], _LEAST_MISS)

    def next_rung(self) -> int | None:
        """Up until one is enough, and then down again for as long as a lower one promises to be."""
        if not self.excesses:
            return 0
        high = min((rung for rung, x in self.excesses.items() if x <= 0), default=self.top + 1)
        low = max((rung for rung in self.excesses if rung < high), default=None)
        if low is None or low + 1 >= high:
            return None
        excess, start = self.excesses[low], self.noises[low]
        if high > self.top:
            wanted = start - (excess + _SAFETY) * 1.25 ** (len(self.excesses) - 1)
        else:
            gap = excess - self.excesses[high]
            wanted = start + (excess / gap if gap < math.inf else 0.5) * (self.noises[high] - start)
        rung = next((n for n in range(low + 1, self.top) if self.noises[n] <= wanted), self.top)
        return rung if rung < high else None
