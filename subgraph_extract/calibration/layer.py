"""Calibrates one layer: finds what its model can store, solves, and keeps what helps."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..editing.grids import check_storable
from ..editing.plan import plan, sharers
from ..errors import ExtractionError
from ..graph.node import constants_of
from ..matching.program import Program
from ..modules.block import Block
from ..pairing.layer_pair import LayerPair
from ..pairing.sqnr import SQNRMeter
from ..pairing.wiring import feeds_rectifier
from ..quantizers.find import constant_grid
from ..quantizers.grid import Grid, with_integers
from ..report import Row
from . import scales
from .bounds import Freedom, usable
from .gptq import GPTQSolver, NormalEquations, Regularization
from .hessian import Blocking
from .objective import Example, Objective

_BOLD, _USUAL, _TIMID = (
    Regularization(0.01, 1.0),
    Regularization(0.1, 0.6),
    Regularization(2.0, 1.0),
)
_FEW, _MANY = 2, 12
"""Rows of samples for each of the Hessian's columns."""
_SHRINKAGE_WORTH = 1.4
"""How many times its least error a layer may have, to be rid of shrinkage."""
Examples = Callable[[], Iterable[Example]]


class Candidate(NamedTuple):
    matrix: Tensor
    grid: Grid | None = None
    damping: float | None = None


class _Option(NamedTuple):
    """A weight and a bias to choose, with the steps that made them."""

    candidate: Candidate
    bias: Tensor
    steps: list[str]


class LayerCalibrator:
    def __init__(
        self, program: Program, pair: LayerPair, steps: Collection[str], blocking: Blocking
    ) -> None:
        self.program, self.match, self.notes = program, pair.quantized, list[str]()
        self.goal = Objective(pair, blocking)
        self.block, self.op = self.goal.block, self.goal.op
        self.current = Candidate(
            self.op.matrix(self.block.weight.data.to(self.goal.matrix)), self.block.layer.grid
        )
        checks = {
            "scales": self._check_scales,
            "rounding": self._check_weight,
            "bias": self._check_bias,
        }
        self.steps = [
            step for step, check in checks.items() if step in steps and self._passes(step, check)
        ]
        """Those that were asked for, and whose result the model can store."""
        if self.steps and blocking.count > 1:
            self.notes.append(
                f"its Hessian was cut into {blocking.count} blocks, to fit memory_budget"
            )

    def solve(self, fitted: Examples, holdout: Examples | None) -> tuple[Block | None, Row]:
        """The better block, if there is one, and the report's row."""
        if self.steps and not self.goal.fit(fitted()):
            self.steps = []
            self.notes.append("none of the fitted samples reach it")
        if not self.steps:
            return None, self._row([], self.current, None, None)
        self.judged = holdout or fitted
        options = self._options(can_choose=holdout is not None)
        meters = self.goal.judge(self.judged, [(x.candidate.matrix, x.bias) for x in options])
        best = _choice(meters)
        candidate, bias, done = options[best]
        if failed := [step for step in self.steps if step not in done]:
            self.notes.append(f"{', '.join(failed)}: it did not help")
        block = self._edited(candidate, bias if "bias" in done else None) if done else None
        if (
            block
            and not block.requantized
            and not self._passes(", ".join(done), lambda: self._check(block))
        ):
            return None, self._row([], self.current, meters[0].sqnr, meters[0].sqnr)
        figures = (meters[0].sqnr, meters[best].sqnr) if meters[0].signal else (None, None)
        return block, self._row(done, candidate, *figures)

    def solve_on(self, grids: list[Grid]) -> list[tuple[Grid, Tensor, Tensor]] | None:
        """A quick result on each of these grids, with its new scales, weight matrix and bias."""
        solver = self.goal.equations(centred="bias" in self.steps).solver(_USUAL)
        if solver is None:
            return None
        grids, freedom = [self._clipped(x, solver.ideal, solver) for x in grids], self._freedom()
        matrices = solver.round(freedom.stacked(grids)).chunk(len(grids), 1)
        return [(x, matrix, self._bias(matrix)) for x, matrix in zip(grids, matrices, strict=True)]

    def _options(self, can_choose: bool) -> list[_Option]:
        """The layer as it is, then with a new bias, then with new weights too."""
        only_bias = [step for step in self.steps if step == "bias"]
        return [
            _Option(self.current, self.goal.bias, []),
            _Option(self.current, self._bias(self.current.matrix), only_bias),
            *(_Option(x, self._bias(x.matrix), self.steps) for x in self._candidates(can_choose)),
        ]

    def _candidates(self, can_choose: bool) -> list[Candidate]:
        """The weight with the least error, and that without its shrinkage."""
        if self.steps == ["bias"] or (fitted := self._new_weight(can_choose)) is None:
            return []
        if "scales" not in self.steps or (gains := self._lost_gains(fitted.matrix)) is None:
            return [fitted]
        assert fitted.grid is not None
        grid, matrix = scales.unshrunk(self.op, fitted.grid, fitted.matrix, gains)
        return [fitted, self._finished(Candidate(matrix, grid, fitted.damping))]

    def _lost_gains(self, matrix: Tensor) -> Tensor | None:
        """Least squares shrinks outputs towards their mean, which hurts where large ones count.

        A ReLU then cuts off too much, and no later layer can undo that. A classifier loses its
        top scores, which a few samples do not show.
        """
        if feeds_rectifier(self.goal.pair.reference) and self.goal.blocking.count == 1:
            return self.goal.gains_for_spread(matrix, centred="bias" in self.steps)
        return self.goal.gains_for_peak(matrix) if self.goal.rows_per_column < _FEW else None

    def _freedom(self) -> Freedom:
        assert self.current.grid is not None
        zeros = (self.goal.target.weight == 0) & self.op.spread(self.goal.gain != 0)
        return Freedom(self.op, self.match.weight, self.current.grid, zeros)

    def _clipped(self, grid: Grid, weight: Tensor, solver: GPTQSolver) -> Grid:
        importance = solver.energy * self.goal.gain.square().view(self.op.groups, -1, 1)
        free_zero = self.program.weight_quantizer(self.match).has_free_zero_point
        return scales.clipped_grid(
            grid, self.op.weight(weight), self.op.weight(importance), free_zero
        )

    def _new_weight(self, can_choose: bool) -> Candidate | None:
        grid, freedom = self.current.grid and usable(self.current.grid), self._freedom()
        equations = self.goal.equations(centred="bias" in self.steps)
        assert grid is not None
        if "rounding" not in self.steps:
            if (plain := equations.solver(Regularization(_USUAL.damping, 0.0))) is None:
                return None
            grid = self._clipped(grid, self.goal.matrix, plain)
            return self._finished(Candidate(self.goal.matrix, grid))
        if (chosen := self._regularized(equations, grid, freedom, can_choose)) is None:
            return None
        solver, (matrix, grid, damping) = chosen
        assert grid is not None
        if "scales" in self.steps:
            if scales.has_scale_per_row(self.op, grid):
                grid, matrix = scales.best_widening(grid, solver, freedom)
            for _ in range(2 if grid.bits < 4 else 1):  # Coarse grids gain most from another.
                matrix = solver.descend(matrix, freedom.bounds(grid))
                grid, matrix = scales.refitted(self.op, grid, matrix, solver)
        return self._finished(
            Candidate(solver.descend(matrix, freedom.bounds(grid)), grid, damping)
        )

    def _regularized(
        self, equations: NormalEquations, grid: Grid, freedom: Freedom, can_choose: bool
    ) -> tuple[GPTQSolver, Candidate] | None:
        """The samples that were held out choose how far to trust the others."""
        plenty = self.goal.rows_per_column
        choices = [_BOLD, _USUAL] if plenty > _MANY else [_USUAL]
        if plenty < _FEW:
            choices = [_USUAL, _TIMID] if can_choose else [_TIMID if plenty < 0.5 else _USUAL]
        best, least = None, math.inf
        for regularization in choices:
            if (solver := equations.solver(regularization)) is None:
                continue
            if "scales" in self.steps and best is None:
                grid = self._clipped(grid, solver.ideal, solver)
            matrix = solver.round(freedom.bounds(grid))
            noise = (
                self.goal.judge(self.judged, [(matrix, self._bias(matrix))])[0].noise
                if len(choices) > 1
                else 0
            )
            if noise < least:
                best, least = (solver, Candidate(matrix, grid, regularization.damping)), noise
        return best

    def _finished(self, candidate: Candidate) -> Candidate:
        """On its grid. A channel that its batch norm multiplies by zero keeps its weights."""
        muted = (self.goal.gain == 0).view(self.op.groups, -1, 1)
        grid, whole = candidate.grid, self.current.grid
        assert grid is not None and whole is not None
        weight = self.op.weight(torch.where(muted, self.current.matrix, candidate.matrix))
        snapped = grid.snap(weight).to(self.block.weight.dtype).to(weight.dtype)
        if "scales" in self.steps:
            whole = dataclasses.replace(grid, qmin=whole.qmin, qmax=whole.qmax)
        return candidate._replace(matrix=self.op.matrix(snapped), grid=whole)

    def _bias(self, matrix: Tensor) -> Tensor:
        return (
            self._on_bias_grid(self.goal.best_bias(matrix))
            if "bias" in self.steps
            else self.goal.bias
        )

    def _on_bias_grid(self, bias: Tensor) -> Tensor:
        grid = self.match.bias and constant_grid(self.match.bias)
        return grid.snap(bias) if grid else bias

    def _edited(self, candidate: Candidate, bias: Tensor | None) -> Block:
        block, dtype = copy.copy(self.block), self.block.weight.dtype
        weight = self.op.weight(candidate.matrix).to(dtype)
        block._parameters = {"weight": nn.Parameter(weight, False), "bias": self.block.bias}
        if bias is not None:
            block.bias = nn.Parameter(bias.to(dtype), False)
        if candidate.grid is not None and candidate.grid is not self.current.grid:
            block.layer = dataclasses.replace(
                block.layer, grid=with_integers(candidate.grid, weight)
            )
            block.requantized = True
        return block

    def _row(self, done: list[str], candidate: Candidate, before: Any, after: Any) -> Row:
        changed, old, new = 0.0, self.current.grid, candidate.grid
        if old is not None and new is not None and candidate is not self.current:
            found = with_integers(new, self.op.weight(candidate.matrix))
            changed = float((found.integers() != old.integers()).float().mean()) if found else 1.0
        return report_row(
            self.match.name, done, changed, candidate.damping, (before, after), self.notes
        )

    def _passes(self, step: str, check: Callable[[], None]) -> bool:
        try:
            check()
        except ExtractionError as error:
            self.notes.append(f"{step}: {first_sentence(error)}")
            return False
        return True

    def _check_weight(self) -> None:
        """Before any solving, on the weight that is there."""
        if self.current.grid is None:
            found = self.program.quantizers.get(f"{self.match.name}.weight")
            raise ExtractionError(found.quantizer.note if found else "its weight is not quantized")
        self._check_unshared(
            {
                c: -c.value if c.value.is_floating_point() else ~c.value
                for c in constants_of(self.match.weight)[:1]
            }
        )

    def _check_scales(self) -> None:
        self._check_weight()
        quantizer, grid = self.program.weight_quantizer(self.match), self.current.grid
        if len(quantizer.uses) > 1:
            raise ExtractionError(f"it shares the quantizer {quantizer.name!r}")
        if self.match.bias is not None and constant_grid(self.match.bias):
            raise ExtractionError("its bias is quantized, on a grid that goes with the weight's")
        assert grid is not None
        check_storable(self.program, quantizer, grid.replace(scale=grid.scale * 2))

    def _check_bias(self) -> None:
        if self.match.bias is None and not self.match.chain:
            raise ExtractionError("it has no bias or batch norm")
        moved = self._on_bias_grid(self.goal.bias + (self.goal.gain != 0))
        self._check(self._edited(self.current, moved))

    def _check(self, block: Block) -> None:
        self._check_unshared(plan(self.match, block))

    def _check_unshared(self, edits: Any) -> None:
        for constant, user in sharers(self.match, edits):
            raise ExtractionError(f"it shares {constant.name!r} with {user.name!r}")


def _choice(meters: list[SQNRMeter]) -> int:
    """The least error. An unshrunk weight, which comes last, may have a little more."""
    noises, last = [meter.noise for meter in meters], len(meters) - 1
    if not meters[0].signal:  # No held-out sample reaches the layer.
        return last
    is_near = noises[last] < min(*noises[:2], _SHRINKAGE_WORTH * min(noises))
    return last if is_near else noises.index(min(noises))


def report_row(
    name: str,
    steps: list[str],
    changed: Any,
    damping: Any,
    sqnrs: tuple[Any, Any],
    notes: list[str],
) -> Row:
    return {
        "name": name,
        "steps": ", ".join(steps) or "none",
        "changed": changed,
        "damping": damping,
        "sqnr_before": sqnrs[0],
        "sqnr_after": sqnrs[1],
        "note": "; ".join(notes),
    }


def first_sentence(error: Exception) -> str:
    return str(error).partition(". ")[0].rstrip(".")
