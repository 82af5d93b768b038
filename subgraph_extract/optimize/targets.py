"""The accuracies that `recover` can aim at, and how far a model is from one."""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from scipy import stats
from torch import Tensor, nn

from ..analysis.outputs import Output, OutputMeter
from ..analysis.positions import counted
from ..analysis.samples import Batch
from ..analysis.workspace import Run, Workspace
from ..errors import ExtractionError
from ..extract.extraction import source_of
from ..extract.placement import Placement
from ..support import ranks
from ..support.models import clone, set_eval
from ..support.state import grad_mode, under

_AGREEMENT_CONFIDENCE, _SQNR_CONFIDENCE = 0.85, 0.99
"""Confidence level of each lower bound."""
_RIVALS, _NEIGHBOURS, _MOST_ROWS, _RESAMPLES = 5, 16, 2048, 500
Outputs = list[list[Tensor]]
Meters = list[OutputMeter]
Estimate = tuple[float, float]
"""The best guess, and its lower bound."""


class Score(NamedTuple):
    value: float
    """The best guess for new data. Higher is better."""
    least: float
    """What it is at the least, given how few samples there are."""
    meter: OutputMeter


class Target:
    """Models are called on the held-out samples, beside the float model."""

    name: str
    goal: float
    rounds = 7
    """Of calibration. If none reaches the goal, one more is made with every change."""

    def __init__(self, workspace: Workspace, goal: float) -> None:
        self.workspace, self.goal = workspace, goal
        self.batches = workspace.samples.validation_batches()

    def score(self, placement: Placement, run: Run) -> Score:
        outputs = list(map(run, self.batches))
        pairs = zip(self.batches, outputs, strict=True)
        meters = _gathered([x for pair in pairs for x in self._sample_by_sample(*pair)])
        return Score(*self._estimate(placement, outputs, meters), OutputMeter(meters))

    def excess(self, value: float) -> float:
        """The logarithm of how many times too large the error's power is, roughly."""
        raise NotImplementedError

    def obstacle(self) -> str:
        """Why not even the float model could be shown to reach the goal, if so."""
        return ""

    def facts(self) -> dict[str, Any]:
        return {}

    def _estimate(self, placement: Placement, outputs: Outputs, meters: Meters) -> Estimate:
        raise NotImplementedError

    def _sample_by_sample(self, batch: Batch, actual: list[Tensor]) -> Iterator[OutputMeter]:
        """Or all at once, if the outputs have no row for each."""
        expected, described = self.workspace.expected(batch), self._described(batch)
        has_rows = all(y.shape[:1] == (batch.size,) for y in (*actual, *expected))
        for rows in [slice(n, n + 1) for n in range(batch.size)] if has_rows else [...]:
            meter, mask = OutputMeter(), None if batch.mask is None else batch.mask[rows]
            meter.add(described, [y[rows] for y in actual], [y[rows] for y in expected], mask)
            yield meter

    def _described(self, batch: Batch) -> dict[str, Output]:
        return self.workspace.route(batch).reference.outputs


class Sqnr(Target):
    name = "output_sqnr"

    def excess(self, value: float) -> float:
        return (self.goal - value) * math.log(10) / 10

    def _estimate(self, placement: Placement, outputs: Outputs, meters: Meters) -> Estimate:
        if (sqnr := OutputMeter(meters).sqnr) is None:
            raise ExtractionError("The two models' outputs cannot be compared. Pass a metric.")
        each = [x.sqnr for x in meters if x.sqnr is not None and math.isfinite(x.sqnr)]
        if len(each) < 2:
            return sqnr, sqnr
        error = statistics.stdev(each) / math.sqrt(len(each))
        return sqnr, sqnr - float(stats.t.ppf(_SQNR_CONFIDENCE, len(each) - 1)) * error


class Metric(Target):
    name, rounds = "metric", 5

    def __init__(self, workspace: Workspace, metric: Callable[[Any], float], drop: float) -> None:
        self.metric, self.max_drop, self.values = metric, drop, dict[Placement, float]()
        self.of_float = self._call(workspace.reference.model)
        super().__init__(workspace, self.of_float - drop)

    def excess(self, value: float) -> float:
        return _excess(self.of_float - value, self.max_drop)

    def facts(self) -> dict[str, Any]:
        return {"float_metric": self.of_float, "metric_calls": 1 + len(self.values)}

    def _estimate(self, placement: Placement, outputs: Outputs, meters: Meters) -> Estimate:
        if placement not in self.values:
            self.values[placement] = self._call(source_of(self.workspace.model(placement)))
        return self.values[placement], self.values[placement]

    @under(grad_mode(False))
    def _call(self, model: nn.Module) -> float:
        value = self.metric(_copy_in_eval_mode(model))
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if math.isnan(number):
            raise ExtractionError(f"metric must return one number, and it gave {value!r}.")
        return ranks.gather(number)[0]


class Agreement(Target):
    """A class flips where the error exceeds the float model's margin. Flips are too rare to count
    on a few samples. But margins are known for all of them, and errors for those held out. So each
    sample is tried with the errors of the held-out ones whose margins are nearest its own.
    """

    name = "agreement"

    def __init__(self, workspace: Workspace, goal: float) -> None:
        super().__init__(workspace, goal)
        found = (self._logits(x, workspace.expected(x)) for x in workspace.samples.batches)
        self.logits = _joined([{k: _best(y).values for k, y in x.items()} for x in found])

    def excess(self, value: float) -> float:
        return _excess(1 - value, 1 - self.goal)

    def obstacle(self) -> str:
        for logits in self.logits.values():
            if _expected_agreement(logits, logits, torch.zeros_like(logits))[1] < self.goal:
                return f"{len(logits)} samples are too few to show so high an agreement"
        return ""

    def _logits(self, batch: Batch, outputs: list[Tensor]) -> dict[str, Tensor]:
        pairs = zip(self._described(batch).items(), outputs, strict=True)
        return {name: counted(y, batch.mask).float().cpu() for (name, x), y in pairs if x.is_logits}

    def _estimate(self, placement: Placement, outputs: Outputs, meters: Meters) -> Estimate:
        summary = OutputMeter(meters).summary()
        if "agreement" not in summary:
            raise ExtractionError(
                "The model has no output of class scores, so there is no agreement. "
                "Aim at output_sqnr, or at a metric of your own."
            )
        low, high = summary["agreement_interval"]
        if not self.logits or summary["agreement_count"] > _MOST_ROWS:
            return summary["agreement"], low
        theirs, errors = list[dict[str, Tensor]](), list[dict[str, Tensor]]()
        for batch, actual in zip(self.batches, outputs, strict=True):
            expected = self._logits(batch, self.workspace.expected(batch))
            best = {key: _best(y) for key, y in expected.items()}
            ours = {k: y.gather(1, best[k].indices) for k, y in self._logits(batch, actual).items()}
            theirs.append({key: x.values for key, x in best.items()})
            errors.append({key: ours[key] - x.values for key, x in best.items()})
        judged, moved = _joined(theirs), _joined(errors)
        value, least = min(_expected_agreement(self.logits[k], judged[k], moved[k]) for k in judged)
        return min(value, high), min(least, high)


def chosen_target(
    agreement: Any, output_sqnr: Any, metric: Any, max_drop: Any
) -> Callable[[Workspace], Target]:
    """The arguments are checked at once, before any data is read."""
    if sum(x is not None for x in (agreement, output_sqnr, metric)) != 1:
        raise ExtractionError("Name one target: agreement, output_sqnr, or metric with max_drop.")
    if (metric is None) != (max_drop is None):
        raise ExtractionError("metric and max_drop go together: a score, and how far it may fall.")
    if agreement is not None:
        _check("agreement", agreement, "a share above 0, up to 1, such as 0.95", 1e-9, 1)
        return lambda workspace: Agreement(workspace, agreement)
    if output_sqnr is not None:
        _check("output_sqnr", output_sqnr, "a number of decibels, such as 30", -1e9, 1e9)
        return lambda workspace: Sqnr(workspace, output_sqnr)
    if not callable(metric):
        raise ExtractionError("metric must be a function, which takes a model and gives a score.")
    _check("max_drop", max_drop, "0 or more, in the metric's own units", 0, math.inf)
    return lambda workspace: Metric(workspace, metric, max_drop)


def _copy_in_eval_mode(model: nn.Module) -> nn.Module:
    """For the user's code, which may change what it is given."""
    copy = clone(model)
    set_eval(list(copy.modules()))
    return copy


def _check(name: str, value: Any, what: str, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise ExtractionError(f"{name} must be {what}, not {value!r}.")


def _excess(loss: float, allowed: float) -> float:
    """Such a loss grows with the error's amplitude."""
    return 2 * math.log(max(loss, allowed / 4, 1e-9) / max(allowed, 1e-9))


def _expected_agreement(logits: Tensor, judged: Tensor, errors: Tensor) -> Estimate:
    """By a Bayesian bootstrap with Jeffreys' prior."""
    margins = [(x[:, 0] - x[:, 1]).nan_to_num() for x in (logits, judged)]
    distances = (margins[0][:, None] - margins[1]).abs()
    nearest = distances.topk(min(_NEIGHBOURS, len(judged)), largest=False).indices
    variants = _variants(judged, errors)[nearest]
    agrees = ((logits[:, None, None] + variants).argmax(-1) == 0).float().mean(-1)
    generator = torch.Generator().manual_seed(0)
    of_samples, of_errors, of_prior = (
        torch.empty(_RESAMPLES, count).exponential_(generator=generator)
        for count in (len(logits), len(judged), 2)
    )
    weights = of_errors[:, nearest]
    chances = (weights * agrees).sum(-1) / weights.sum(-1)
    prior = of_prior / 2
    draws = ((of_samples * chances).sum(1) + prior[:, 0]) / (of_samples.sum(1) + prior.sum(1))
    return float(agrees.mean()), float(draws.quantile(1 - _AGREEMENT_CONFIDENCE))


def _best(logits: Tensor) -> Any:
    return logits.topk(min(_RIVALS, logits.shape[-1]))


def _variants(logits: Tensor, errors: Tensor) -> Tensor:
    """Each row's errors could as well have met other classes, or had the other sign.

    That is not so for the part that only shrinks all the logits, which flips no class.
    """
    logits, errors = ((x - x.mean(1, keepdim=True)).nan_to_num(0, 0, 0) for x in (logits, errors))
    errors = errors - logits * (logits * errors).sum() / logits.square().sum().clamp(min=1e-30)
    rolled = torch.stack([errors.roll(shift, 1) for shift in range(errors.shape[1])], 1)
    return torch.cat([rolled, -rolled], 1)


def _joined(batches: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    batches = _gathered(batches)
    rows = {key: torch.cat([x[key] for x in batches if key in x]) for key in batches[0]}
    return {key: x[:: math.ceil(len(x) / _MOST_ROWS)] for key, x in rows.items()}


def _gathered(items: list[Any]) -> list[Any]:
    return [item for each in ranks.gather(items) for item in each]
