"""Gives every quantizer its share of the model's output error."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..ir.find_quantizer import constant_site, unrounded
from ..ir.interpreter import evaluate
from ..ir.node import Node
from ..ir.quantizers import QuantizerMatch
from ..report import Report, Row
from ..support.data import Transform
from ..support.files import PathLike
from ..support.inputs import Data, Inputs, Model
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from . import causes, page
from .model_pair import ModelPair
from .outputs import OutputMeter, warn_if_few
from .positions import MaskFunction, counted
from .probing import Probe, key_of
from .replay import Replay
from .samples import Batch, Side
from .sqnr import SQNRMeter, energy
from .workspace import Workspace

_RUINED_SQNR, _MOST_RUINED = 6.0, 3
"""An error this large is no small change. So many of those quantizers are toggled too."""
_EXPLAINED, _MOST_EXPLAINED = 0.8, 10
"""The worst quantizers get a cause, until they make up this share or number."""
_OBSERVED_SAMPLES, _TRIED_SAMPLES = 4, 16
_CANCELLED_DB, _NEGLIGIBLE = 3, 1e-6
_NO_SUM = (
    "The shares do not add up: errors cancel, as they do in a calibrated model, whose layers make "
    "up for the quantizers before them. Go by the gains, or rank the uncalibrated model."
)


class Sensitivity(Report):
    def to_html(self) -> str:
        """One self-contained page: the verdict, what to mend, a chart and a table."""
        return page.render(self, None)

    def save_html(self, path: PathLike) -> None:
        page.save(self.to_html(), path)


@on_out_of_memory("the size of each batch")
@measuring
def sensitivity(
    float_model: Model,
    quantized_model: Model,
    data: Data,
    *,
    transform: Transform = None,
    mask: MaskFunction = None,
) -> Sensitivity:
    """A row for each quantizer, worst first.

    `output_sqnr` is the model's if that quantizer alone were on, and `share` is its part of the
    sum of those errors. The worst have a `cause`, and the `gain` in decibels that switching them
    off gave in the model as it is. Those that gain have a `remedy`.
    """
    workspace, study = Workspace(float_model, quantized_model, mask), Study()
    run, first = workspace.calling(quantized_model), list[Batch]()
    for number, batch in enumerate(workspace.stream(data, transform)):
        study.outputs = OutputMeter([study.outputs, workspace.score(run, [batch])])
        study.add(models := workspace.route(batch), batch.load(), batch.mask, number)
        if sum(x.size for x in first) < _TRIED_SAMPLES:
            first.append(workspace.samples.add(batch.load(), batch.label, batch.mask))
            first[-1].side = Side.JUDGE
    if not study.quantizers:
        raise ExtractionError(
            "The second model has no quantizer. Pass the float model first, then the quantized one."
        )
    rows, summary = study.rows(), study.outputs.summary()
    _try_switching_off(workspace, [row for row in rows if row["cause"]], first)
    if workspace.start.history.is_calibrated or study.cancels():
        summary["note"] = _NO_SUM
    warn_if_few(summary, "data")
    return Sensitivity(rows, models.skipped, **summary)


def _try_switching_off(workspace: Workspace, rows: list[Row], batches: list[Batch]) -> None:
    """Gives each row its `gain`. One that gains nothing loses its `remedy`."""

    def sqnr_without(name: str) -> float | None:
        def run(batch: Batch) -> list[Tensor]:
            return _without(workspace.route(batch).quantized, name).run(batch.load())

        return workspace.score(run, batches).worst_part_sqnr

    before = sqnr_without("")
    for row in rows:
        if before is not None and (after := sqnr_without(row["name"])) is not None:
            row["gain"] = 0.0 if after == before else after - before
            row["remedy"] = row["remedy"] if row["gain"] >= page.LEAST_GAIN else ""


def _without(replay: Replay, name: str) -> Replay:
    match, arguments = replay.program.quantizers.get(name), dict[Any, Any]()
    for user, used in match.uses if match else ():
        if (key := key_of(user, used)) is not None:
            arguments[user] = {key: unrounded(used)}
    return replay.overridden(arguments, lambda other, x, run: x.clone() if other == name else run())


class Study:
    """If `uncalibrated`, weights count as the float ones would, rounded to their grids."""

    def __init__(self, uncalibrated: bool = False) -> None:
        self.uncalibrated = uncalibrated
        self.quantizers: dict[str, QuantizerMatch] = {}
        self.outputs, self.signal = OutputMeter(), 0.0
        self.noise: dict[Hashable, float] = defaultdict(float)
        self.toggled: set[Hashable] = set()
        self.local: dict[Hashable, float] = {}
        """The SQNR of the tensor that each one changes."""
        self.diagnoses: dict[Hashable, causes.Diagnosis] = {}
        self._probes: dict[ModelPair, Probe] = {}

    def add(self, models: ModelPair, batch: Inputs, mask: Tensor | None, seed: int) -> None:
        probe, inputs = self.probe(models), models.quantized.inputs(batch)

        def observe(name: Any, y: Tensor, error: Tensor) -> None:
            if name not in self.local and y.numel():
                self._observe(models, probe, name, y, error, mask)

        outputs, errors = probe.estimate(inputs, mask, seed, activations=True, observe=observe)
        if not self.signal:
            worst = sorted(self.local, key=self.local.__getitem__)[:_MOST_RUINED]
            self.toggled |= {name for name in worst if self.local[name] < _RUINED_SQNR}
        self.toggled |= {name for name, error in errors.items() if error is None}
        estimates = {name: x or 0.0 for name, x in errors.items() if name not in self.toggled}
        others = [name for name in errors if name in self.toggled]
        toggled = probe.toggled(
            others, inputs, outputs, mask, _NEGLIGIBLE * sum(estimates.values())
        )
        for name, error in (estimates | toggled).items():
            self.noise[name] += error
        self.signal += probe.signal(outputs, mask)

    def cancels(self) -> bool:
        """Whether the whole error is far below the sum of its parts."""
        whole, parts = (
            self.outputs.worst_part_sqnr,
            SQNRMeter(self.signal, sum(self.noise.values())),
        )
        return whole is not None and whole > max(parts.sqnr, 0) + _CANCELLED_DB

    def rows(self) -> list[Row]:
        total, explained, rows = sum(self.noise.values()), 0.0, list[Row]()
        order = {name: depth for depth, name in enumerate(self.quantizers)}
        for name in sorted(order, key=lambda name: -self.noise.get(name, -1.0)):
            match, (sqnr, note) = self.quantizers[name], self._blame(name)
            grid, share = match.quantizer.grid, self.noise.get(name, 0.0) / (total or 1.0)
            share = 1.0 if math.isnan(share) else share  # Its error is infinite.
            is_worst = share > 0 and explained < _EXPLAINED and len(rows) < _MOST_EXPLAINED
            cause, remedy = self.diagnoses.get(name, ("", "")) if is_worst else ("", "")
            row: Row = {
                "name": name,
                "label": match.label,
                "role": match.role,
                "bits": grid and grid.bits,
            }
            row |= {"output_sqnr": sqnr, "share": share, "cause": cause, "remedy": remedy}
            rows.append(row | {"gain": None, "depth": order[name], "note": note})
            explained += share
        return rows

    def _blame(self, name: str) -> tuple[float | None, str]:
        """The SQNR with this quantizer alone, or the model's if that is higher. Also a note."""
        if name not in self.noise:
            return None, "it does not reach the outputs, or has no float twin"
        sqnr, whole = SQNRMeter(self.signal, self.noise[name]).sqnr, self.outputs.worst_part_sqnr
        notes = ["toggled"] * (name in self.toggled)
        if whole is not None and sqnr < whole - _CANCELLED_DB:
            notes.append("alone it would be worse, but other errors cancel some of it")
        return sqnr if whole is None else max(sqnr, whole), "; ".join(notes)

    def probe(self, models: ModelPair) -> Probe:
        if models in self._probes:
            return self._probes[models]
        probe = self._probes[models] = Probe(models)
        for name, match in models.quantized.program.quantizers.items():
            self.quantizers.setdefault(name, match)
            for (user, used), site in zip(match.uses, match.sites, strict=False):
                floats, key = probe.floats.get(user, {}), key_of(user, used)
                if key == "bias" and key in floats and site.source is not None:
                    rounding = evaluate(used) - evaluate(site.source)
                    probe.changes[user][name] = {"bias": floats["bias"] + rounding}
                elif key in floats and self.uncalibrated and match.tensor is used:
                    grid, value = match.quantizer.grid, floats[key]
                    probe.changes[user][name] = {key: grid.snap(value) if grid else evaluate(used)}
                elif key is not None and key in floats:
                    probe.changes[user][name] = {key: evaluate(used)}
                    if key == "weight" and "bias" in floats:  # Calibration corrects it there.
                        probe.changes[user][name]["bias"] = _unquantized_bias(user, floats["bias"])
        return probe

    def _observe(
        self,
        models: ModelPair,
        probe: Probe,
        name: str,
        y: Tensor,
        error: Tensor,
        mask: Tensor | None,
    ) -> None:
        """Causes are read from the first batch, and from only a few of its images."""
        match = models.quantized.program.quantizers[name]
        grid, pair = match.quantizer.grid, models.pairs.get(next(iter(match.layers), ""))
        if y.dim() > 3:
            y, error = y[:_OBSERVED_SAMPLES], error[:_OBSERVED_SAMPLES]
        elif mask is not None and (grid is None or grid.axis is None or match.role != "activation"):
            y, error = counted(y, mask), counted(error, mask)
        self.local[name] = SQNRMeter(energy(y), energy(error)).sqnr
        if match.role == "activation":
            self.diagnoses[name] = causes.diagnose_activation(match.label, grid, y, error)
        elif match.role == "weight" and pair is not None:
            layer = pair.quantized
            weight = probe.floats[layer.node]["weight"]
            change, errors = (
                evaluate(layer.weight) - weight,
                counted(error, None, max(layer.op.channel_axis, -error.dim())),
            )
            self.diagnoses[name] = causes.diagnose_weight(
                layer.layer.grid, weight, change, errors, layer.op.output_axis
            )
        else:
            self.diagnoses[name] = causes.diagnose_constant(match.label, grid)


def _unquantized_bias(layer: Node, otherwise: Tensor) -> Tensor:
    bias = layer.kwargs["bias"]
    if bias is None:
        return torch.zeros_like(otherwise)
    site = constant_site(bias)
    return evaluate(site.source if site and site.source else bias)
