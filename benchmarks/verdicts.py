"""How often the 95% bound is at or below the truth, and how far below it is.

Each run is `recover` on a tiny seeded model, which counts and bounds as `ship` does. The truth is
the same score on many fresh samples.
"""

import math
import statistics
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import subgraph_extract as se
from subgraph_extract.report import Row

from . import common

LEAST_HELD, WIDEST_GAP, JUDGED, FRESH = 0.9, 3, 512, 20_000


def classifier() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10, bias=False))


def segmenter() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 1, bias=False))


def vectors(count: int) -> Tensor:
    return torch.randn(count, 16)


def with_outliers(count: int) -> Tensor:
    return vectors(count) * torch.where(torch.rand(count, 1) < 0.02, 5, 1)


def pictures(count: int) -> Tensor:
    """The pixels of one go together."""
    return torch.randn(count, 3, 1, 1) + 0.5 * torch.randn(count, 3, 8, 8)


def same_class(expected: Tensor, actual: Tensor) -> float:
    return 100 * float((expected.argmax(1) == actual.argmax(1)).float().mean())


def overlap(expected: Tensor, actual: Tensor) -> float:
    first, second = (
        nn.functional.one_hot(y.argmax(1).flatten(1), 4).bool() for y in (expected, actual)
    )
    objects = torch.arange(4) != first.sum((0, 1)).argmax()
    overlaps = (first & second).sum(1) / (first | second).sum(1)
    return 100 * float(overlaps[:, objects].nanmean(1).nanmean())


def sqnr(expected: Tensor, actual: Tensor) -> float:
    return 10 * math.log10(expected.square().sum() / (expected - actual).square().sum())


class Case(NamedTuple):
    make: Callable[[], nn.Module]
    draw: Callable[[int], Tensor]
    truth: Callable[[Tensor, Tensor], float]
    """In points or decibels."""
    target: dict[str, Any]
    copies: int = 1


CASES = {
    "independent samples": Case(classifier, vectors, same_class, {"agreement": 0.95}),
    "each sample 4 times": Case(classifier, vectors, same_class, {"agreement": 0.95}, 4),
    "masks": Case(segmenter, pictures, overlap, {"agreement": 0.85}),
    "SQNR, one outlier in 50": Case(classifier, with_outliers, sqnr, {"output_sqnr": 15}),
}


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    parser = common.parser(__doc__)
    parser.add_argument("--runs", type=int, default=100)
    args = parser.parse_args(argv)
    with warnings.catch_warnings(action="ignore"):
        rows = [measure(name, 1 if args.quick else args.runs) for name in CASES]
    is_met = all(x["held"] >= LEAST_HELD and x["median_gap"] <= WIDEST_GAP for x in rows)
    common.publish("verdicts", {"verdicts": se.Report(rows, ok=is_met)}, args)
    return 0 if is_met or args.quick else 1


def measure(name: str, runs: int) -> Row:
    gaps = [gap(CASES[name], seed) for seed in range(runs)]
    held = sum(x >= 0 for x in gaps) / runs
    return {"name": name, "runs": runs, "held": held, "median_gap": statistics.median(gaps)}


def gap(case: Case, seed: int) -> float:
    """From the bound up to the truth."""
    torch.manual_seed(seed)
    model, x = case.make().eval(), case.draw(JUDGED + 128).repeat_interleave(case.copies, 0)
    data = list(x[torch.randperm(len(x))].split(128))
    quantized = se.quantize(model, data[:1], runtime="openvino", progress=False)
    grids = {k: x.grid for k, x in se.trace(quantized, data[0]).quantizers.items() if x.grid}
    coarse = se.place(quantized, data[0], {k: x.replace(bits=6) for k, x in grids.items()})
    better: Any = se.recover(model, coarse, data, **case.target, progress=False)
    least, fresh = better.recovery_report.summary["score_at_least"], case.draw(FRESH)
    return case.truth(model(fresh), better(fresh)) - least * (1 if case.truth is sqnr else 100)


if __name__ == "__main__":
    sys.exit(main())
