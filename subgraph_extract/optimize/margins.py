"""Foresees how often the top class flips, where flips are too rare to count on a few samples.

A class flips where the error exceeds the float model's margin. Margins are known for many samples,
and errors for those held out. So each is tried with the errors of those whose margins are nearest.
"""

import torch
from torch import Tensor

from ..analysis.outputs import are_probabilities

RIVALS, _NEIGHBOURS = 5, 16


def rivals(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The best classes' logits and numbers. Probabilities become logits."""
    return as_logits(scores, scores).topk(min(RIVALS, scores.shape[1]))


def as_logits(scores: Tensor, like: Tensor) -> Tensor:
    return scores.float().clamp(min=1e-9).log() if are_probabilities(like) else scores.float()


def expected_hits(logits: Tensor, wanted: Tensor, expected: Tensor, actual: Tensor) -> float:
    """How often the rival at the place `wanted` wins, given the held-out scores of both models."""
    held_out, classes = rivals(expected)
    errors = as_logits(actual, expected).gather(1, classes) - held_out
    margins = [(x[:, 0] - x[:, 1]).nan_to_num() for x in (logits, held_out)]
    distances = (margins[0][:, None] - margins[1]).abs()
    nearest = distances.topk(min(_NEIGHBOURS, len(held_out)), largest=False).indices
    winners = (logits[:, None, None] + _variants(held_out, errors)[nearest]).argmax(-1)
    return float((winners == wanted[:, None, None]).float().mean()) if actual.any() else 0.0


def _variants(logits: Tensor, errors: Tensor) -> Tensor:
    """Each row's errors could as well have met other classes, or had the other sign.

    That is not so for the part that only shrinks all the logits, which flips no class.
    """
    logits, errors = ((x - x.mean(1, keepdim=True)).nan_to_num(0, 0, 0) for x in (logits, errors))
    errors = errors - logits * (logits * errors).sum() / logits.square().sum().clamp(min=1e-30)
    rolled = torch.stack([errors.roll(shift, 1) for shift in range(errors.shape[1])], 1)
    return torch.cat([rolled, -rolled], 1)
