"""Widens the fewest quantizers that bring a model to an accuracy, and then calibrates it."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from tqdm.auto import tqdm

from ..analysis.positions import MaskFunction
from ..analysis.samples import Side
from ..analysis.workspace import Workspace
from ..deploy import runtimes
from ..errors import ExtractionError
from ..extract.extraction import source_of
from ..extract.placement import Placement
from ..report import Report, Row
from ..support import ranks
from ..support.data import Transform
from ..support.files import PathLike
from ..support.inputs import Data, Model
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from .aims import Aim
from .calibrate import calibrated_if_better
from .journal import Journal
from .ladder import Ladder
from .targets import Subject, Target, Verdict
from .widening import Widening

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
    task: str | Callable[[Any, Any], Any] | None = None,
    runtime: str | None = None,
    validation_data: Data = None,
    transform: Transform = None,
    mask: MaskFunction = None,
    progress: bool = True,
    resume: PathLike | None = None,
) -> nn.Module:
    """The cheapest model found that meets one target, with a `recovery_report`.

    `task` says what `agreement` means. `max_drop` is of your own `metric(model)`, where higher is
    better, or else of top-1 accuracy on `(input, label)` batches.
    With `runtime`, it makes only changes that the runtime can run. If the target is out of reach,
    it returns the best model, and the report's `verdict` is "missed".
    """
    aim = Aim(agreement, output_sqnr, metric, max_drop, task)
    if runtime is not None:
        runtimes.named(runtime)
    workspace, sides = Workspace(float_model, quantized_model, mask), [Side.JUDGE, Side.CHOOSE]
    (held_out, _), (data, transform) = (
        aim.inputs(x, transform, mask) for x in (validation_data, data)
    )
    with workspace.loaded(data, held_out, transform, sides, for_a_verdict=True):
        if not any(route.quantized.program.quantizers for route in workspace.routes):
            raise ExtractionError(
                "The second model has no quantizer. Pass the float model first, then the other."
            )
        options = {"targets": [agreement, output_sqnr, max_drop], "runtime": runtime}
        journal = Journal(resume, workspace, **options)
        return Recovery(workspace, aim.target(workspace), runtime, journal, progress).run()


class _Trial(NamedTuple):
    widened: int
    """How many of the changes it has."""
    placement: Placement
    subject: Subject
    expected: float
    calibration: Report | None = None


class Recovery:
    """Each round widens the source anew, as calibrated layers make up for the old quantizers."""

    def __init__(
        self,
        workspace: Workspace,
        target: Target,
        runtime: str | None,
        journal: Journal,
        shown: bool,
    ) -> None:
        self.workspace, self.target, self.runtime = workspace, target, runtime
        self.journal, self.shown = journal, shown and ranks.rank() == 0
        self.trials: list[_Trial] = []
        self.missed: set[Placement] = set()
        self.source = self._trial(0, workspace.start, "as given")

    def run(self) -> nn.Module:
        """If the verdict on a model is a miss, a safer one is judged."""
        best = (
            self.source if self.target.excess(self.source.expected) < -_CLEARLY else self._search()
        )
        while True:
            model = self.workspace.model(best.placement)
            verdict = self.target.judge(best.subject._replace(run=self.workspace.calling(model)))
            self.missed |= {best.placement} if verdict.word == "missed" else set()
            if (
                best.placement not in self.missed
                or (safer := self._search()).placement in self.missed
            ):
                return self._with_reports(model, best, verdict)
            best = safer

    @functools.cached_property
    def widening(self) -> Widening:
        fusion = runtimes.named(self.runtime).fusion if self.runtime else None
        return Widening(self.workspace, self.source.placement, fusion)

    def _search(self) -> _Trial:
        """The one with the fewest changes that is expected to do, or else the closest."""
        while (count := self._next_count()) is not None:
            widened, title = self.widening.placement(count), f"{count} widened, and calibrated"
            kept, report = calibrated_if_better(self.workspace, widened, self.journal, self.shown)
            self.trials.append(self._trial(count, kept, title)._replace(calibration=report))
        trials = [self.source, *self.trials]
        enough = [x for x in (*self.trials, self.source) if self._is_enough(x)]
        closest = max(trials, key=lambda trial: (trial.expected, trial.widened))
        return min(enough, key=lambda trial: trial.widened, default=closest)

    def _next_count(self) -> int | None:
        """Once the rounds are used up, only every change at once is still tried."""
        ladder = Ladder(self.widening.noises_left())
        for trial in self.trials:
            ladder.excesses[trial.widened] = self.target.excess(trial.expected)
            if trial.placement in self.missed:
                ladder.note_miss(trial.widened)
        if self.trials and self._is_enough(self.source):
            return None
        if len(self.trials) < self.target.rounds:
            return ladder.next_rung()
        is_done = ladder.top in ladder.excesses or any(map(self._is_enough, self.trials))
        return None if is_done else ladder.top

    def _trial(self, count: int, placement: Placement, title: str) -> _Trial:
        workspace = self.workspace
        subject = Subject(
            workspace.replaying(placement), lambda: source_of(workspace.model(placement))
        )
        expected = self.target.expect(subject)
        if self.shown:
            tqdm.write(f"Recovering, {title}: expect {self.target.name} {expected:.4g}", sys.stderr)
        return _Trial(count, placement, subject, expected)

    def _is_enough(self, trial: _Trial) -> bool:
        return trial.expected >= self.target.aim and trial.placement not in self.missed

    def _with_reports(self, model: Any, best: _Trial, verdict: Verdict) -> Any:
        before, _, meter = self.target.count(self.source.subject, Side.JUDGE)
        summary = {
            **self.target.facts(),
            **verdict.summary(),
            "obstacle": self._why_not() if verdict.word == "missed" else verdict.doubt(),
            "score_before": before,
            **self.target.figures(before, meter, "_before"),
            **self.target.figures(verdict.value, verdict.meter, "_after"),
            "widened": best.widened,
            "quantizers": len(self.workspace.program(self.source.placement).quantizers),
            "calibrations": len(self.trials),
            **self.workspace.samples.measured_on(),
        }
        rows = [] if best is self.source else self._rows(best, verdict.meter.sqnr)
        vars(model)["recovery_report"] = Report(rows, runtime=self.runtime, **summary)
        if best.calibration is not None:
            vars(model)["calibration_report"] = best.calibration
        return model

    def _rows(self, best: _Trial, last: float | None) -> list[Row]:
        """`gain` is in decibels of the outputs' SQNR, over the rows above."""
        changes, rows = self.widening.changes[: best.widened], []
        sqnrs = [*self.widening.sqnrs(best.widened), last]
        facts = [(x.entry.name, x.match.label, x.title, len(x.layers)) for x in changes]
        facts.append(("calibrate", "every layer", "calibrated", 0))
        for (name, label, change, lost), old, new in zip(facts, sqnrs, sqnrs[1:], strict=False):
            gain = None if old is None or new is None else new - old
            rows.append({"name": name, "label": label, "change": change, "gain": gain})
            rows[-1] |= {"lost_fusions": lost} if self.runtime else {}
        return rows

    def _why_not(self) -> str:
        changed = {change.entry.name for change in self.widening.changes}
        if self.widening.fusion and changed != self.widening.noises.keys():
            worst = max(self.widening.noises.keys() - changed, key=self.widening.noises.__getitem__)
            label = self.widening.program.quantizers[worst].label
            return f"more changes would leave most layers in float. The worst one left is {label}"
        return "it falls short even with every quantizer widened"
