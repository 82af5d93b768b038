"""Widens the fewest quantizers that bring a model to an accuracy, and then calibrates it."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn
from tqdm.auto import tqdm

from ..analysis.outputs import warn_if_few
from ..analysis.positions import MaskFunction
from ..analysis.samples import Side
from ..analysis.workspace import Workspace
from ..deploy import runtimes
from ..errors import ExtractionError
from ..extract.placement import Placement
from ..ir.program import Program
from ..report import Report, Row
from ..support import ranks
from ..support.data import Transform
from ..support.files import PathLike
from ..support.inputs import Data, Model
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from .calibrate import calibrated, if_better
from .journal import Journal
from .targets import Score, Target, chosen_target
from .widening import Widening

_SAFETY = 0.2
"""A round aims this far below the error that is allowed, as a logarithm."""
_CLEARLY = 1.0
"""A source that is less far below it is still calibrated, which costs nothing to run."""


@on_out_of_memory("the size of each batch")
@measuring
def recover(
    float_model: Model,
    quantized_model: Model,
    data: Data,
    *,
    agreement: float | None = None,
    output_sqnr: float | None = None,
    metric: Callable[[Any], float] | None = None,
    max_drop: float | None = None,
    runtime: str | None = None,
    validation_data: Data = None,
    transform: Transform = None,
    mask: MaskFunction = None,
    progress: bool = True,
    resume: PathLike | None = None,
) -> nn.Module:
    """The cheapest model found that meets one target, with a `recovery_report`.

    `metric(model)` is a score of your own, where higher is better, and may fall by `max_drop`.
    With `runtime`, it makes only changes that the runtime can run. If the target is out of reach,
    it returns the best model, and the report's `reached` is false.
    """
    make_target = chosen_target(agreement, output_sqnr, metric, max_drop)
    if runtime is not None:
        runtimes.named(runtime)
    workspace = Workspace(float_model, quantized_model, mask)
    with workspace.loaded(data, validation_data, transform, [Side.JUDGE, Side.CHOOSE]):
        if not any(route.quantized.program.quantizers for route in workspace.routes):
            raise ExtractionError(
                "The second model has no quantizer. Pass the float model first, then the other."
            )
        options = {"targets": [agreement, output_sqnr, max_drop], "runtime": runtime}
        journal = Journal(resume, workspace, **options)
        recovery = Recovery(workspace, workspace.start, make_target(workspace), runtime, progress)
        return recovery.finish(workspace.model(recovery.run(journal)))


class _Trial(NamedTuple):
    widened: int
    """How many of the changes it has."""
    placement: Placement
    score: Score
    calibration: Report | None = None


class Recovery:
    """Each round widens the source anew, as calibrated layers make up for the old quantizers."""

    def __init__(
        self,
        workspace: Workspace,
        start: Placement,
        target: Target,
        runtime: str | None,
        shown: bool,
    ) -> None:
        self.workspace, self.target, self.runtime = workspace, target, runtime
        self.shown, self.obstacle = shown and ranks.rank() == 0, target.obstacle()
        self.source = self.best = _Trial(0, start, target.score(start, workspace.replaying(start)))
        self.trials: list[_Trial] = []

    def run(self, journal: Journal) -> Placement:
        self._say("as given", self.source)
        is_enough = self._is_enough(self.source)
        if is_enough and self.target.excess(self._judged(self.source)) < -_CLEARLY:
            return self.source.placement
        fusion = runtimes.named(self.runtime).fusion if self.runtime else None
        self.widening = Widening(self.workspace, self.source.placement, fusion)
        for count in [0] if is_enough else self._counts():
            self.trials.append(trial := self._try(count, journal))
            self._say(f"{count} widened, and calibrated", trial)
        closest = max([self.source, *self.trials], key=lambda trial: trial.score.value)
        enough = filter(self._is_enough, self.trials)
        self.best = min(enough, key=lambda trial: trial.widened, default=closest)
        return self.best.placement

    def finish(self, model: Any) -> Any:
        """Gives the model of the best placement its reports, with figures from calls of itself."""
        best, rows = self.best, [] if self.best is self.source else self._rows(self.best)
        score = self.target.score(best.placement, self.workspace.calling(model))
        summary = self._summary(best._replace(score=score)) | self.workspace.samples.measured_on()
        warn_if_few(summary, "validation_data", "_after")
        vars(model)["recovery_report"] = Report(rows, runtime=self.runtime, **summary)
        if best.calibration is not None:
            vars(model)["calibration_report"] = best.calibration
        return model

    def _summary(self, best: _Trial) -> dict[str, Any]:
        target, name = self.target, self.target.name
        reached = best.score.least >= target.goal
        return {
            "target": f"{name} of {target.goal:.4g}",
            "reached": reached,
            "obstacle": "" if reached else self._why_not(best),
            "score_before": self.source.score.value,
            "score_after": best.score.value,
            "score_at_least": best.score.least,
            **target.facts(),
            **self.source.score.meter.summary("_before"),
            **best.score.meter.summary("_after"),
            "widened": best.widened,
            "quantizers": len(self.workspace.program(self.source.placement).quantizers),
            "calibrations": len(self.trials),
        }

    def _rows(self, best: _Trial) -> list[Row]:
        """`gain` is in decibels of the outputs' SQNR, over the rows above."""
        changes, rows = self.widening.changes[: best.widened], []
        sqnrs = [*self.widening.sqnrs(best.widened), best.score.meter.sqnr]
        facts = [(x.entry.name, x.match.label, x.title, len(x.layers)) for x in changes]
        facts.append(("calibrate", "every layer", "calibrated", 0))
        for (name, label, change, lost), old, new in zip(facts, sqnrs, sqnrs[1:], strict=False):
            gain = None if old is None or new is None else new - old
            rows.append({"name": name, "label": label, "change": change, "gain": gain})
            rows[-1] |= {"lost_fusions": lost} if self.runtime else {}
        return rows

    def _counts(self) -> Iterator[int]:
        """Up until one is enough, and then down again for as long as fewer promise to be."""
        everything, count = len(self.widening.changes), 0
        for _ in range(self.target.rounds):
            yield count
            enough = [x for x in self.trials if self._is_enough(x)]
            high = min(enough, key=lambda trial: trial.widened, default=None)
            short = [x for x in self.trials if x.widened < (high.widened if high else math.inf)]
            if not short or (low := max(short, key=lambda x: x.widened)).widened == everything:
                return
            count = self._between(low, high)
            if high and count >= high.widened:
                return
        if not any(map(self._is_enough, self.trials)):
            yield everything

    def _between(self, low: _Trial, high: _Trial | None) -> int:
        """The fewest changes that should do, by the ranking's errors and the scores so far."""

        def noise(count: int) -> float:
            return math.log(self.widening.noise_after(count))

        excess = self.target.excess(self._judged(low))
        if high is None:
            wanted = noise(low.widened) - (excess + _SAFETY) * 1.25 ** (len(self.trials) - 1)
        else:
            spare = -self.target.excess(self._judged(high))
            part = excess / (excess + spare) if 0 < excess + spare < math.inf else 0.5
            wanted = noise(low.widened) + part * (noise(high.widened) - noise(low.widened))
        counts = range(low.widened + 1, len(self.widening.changes) + 1)
        return next((count for count in counts if noise(count) <= wanted), counts[-1])

    def _try(self, count: int, journal: Journal) -> _Trial:
        workspace, widened = self.workspace, self.widening.placement(count)
        steps = _steps(self.widening.program)
        better, rows = calibrated(workspace, widened, steps, None, journal, self.shown)
        runs = {placement: workspace.replaying(placement) for placement in (widened, better)}
        kept, report = if_better(workspace, runs, rows)
        return _Trial(count, kept, self.target.score(kept, runs[kept]), report)

    def _judged(self, trial: _Trial) -> float:
        """Where no model could be shown to reach the goal, the best guess has to do."""
        return trial.score.value if self.obstacle else trial.score.least

    def _is_enough(self, trial: _Trial) -> bool:
        return self._judged(trial) >= self.target.goal and (
            trial.score.value >= self.source.score.value
        )

    def _why_not(self, best: _Trial) -> str:
        if self.obstacle:
            return f"{self.obstacle}. Pass more data"
        if best.score.value >= self.target.goal:
            return "it may be reached, but so few samples cannot show it. Pass more data"
        changed = {change.entry.name for change in self.widening.changes}
        if self.widening.fusion and changed != self.widening.noises.keys():
            worst = max(self.widening.noises.keys() - changed, key=self.widening.noises.__getitem__)
            label = self.widening.program.quantizers[worst].label
            return f"more changes would leave most layers in float. The worst one left is {label}"
        return "it falls short even with every quantizer widened"

    def _say(self, what: str, trial: _Trial) -> None:
        if self.shown:
            score = f"{trial.score.value:.4g}, and at least {trial.score.least:.4g}"
            tqdm.write(f"Recovering, {what}: {self.target.name} {score}", sys.stderr)


def _steps(program: Program) -> list[str]:
    """New scales and ranges cost time, and pay where bits are few."""
    grids = [(x.role, x.quantizer.grid) for x in program.quantizers.values()]
    narrow = {role for role, grid in grids if grid and grid.bits < 7}
    extra = {"activation": "ranges", "weight": "scales"}
    return [*(step for role, step in extra.items() if role in narrow), "rounding", "bias"]
