"""Calibrates one layer: tries candidates against its objective, and keeps the best."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ..analysis.pairing import LayerPair
from ..analysis.sqnr import SQNRMeter
from ..editing.plan import plan, sharers
from ..errors import ExtractionError
from ..modules.block import Block
from .bounds import IntegerBounds, integer_bounds
from .gptq import GPTQSolver, Regularization
from .objective import ROWS_PER_COLUMN, Objective

_BOLD, _USUAL, _TIMID = (
    Regularization(0.01, 1.0),
    Regularization(0.1, 0.6),
    Regularization(2.0, 1.0),
)


class LayerCalibrator:
    def __init__(self, pair: LayerPair, steps: Collection[str], samples: int) -> None:
        self.match, self.notes = pair.quantized, list[str]()
        reference, self.block = pair.blocks()
        self.objective = Objective(reference, self.block, samples)
        self.rounds = "rounding" in steps and self.block.layer.grid is not None
        any_shift = (self.objective.importance > 0).double()
        self.shifts = "bias" in steps and self._can_store(self.objective.current, any_shift)

    def solve(self) -> tuple[Block | None, dict[str, Any]]:
        """The better block, if there is one, and the report's row."""
        goal = self.objective
        goal.close()
        shifts, signal = self.shifts and goal.fit.count > 0, float(goal.holdout.signal)
        matrix, damping = goal.current, None
        before, after = goal.error(matrix, shifted=False), goal.error(matrix, shifts)
        if self.rounds and goal.fit.count and (better := self._round(after)):
            matrix, damping, after = better
        done = ["rounding"] * (damping is not None) + ["bias"] * shifts
        row = {
            "name": self.match.name,
            "steps": ", ".join(done) or "none",
            "changed": float((matrix != goal.current).float().mean()),
            "damping": damping,
            "sqnr_before": SQNRMeter(signal, before).sqnr,
            "sqnr_after": SQNRMeter(signal, after).sqnr,
            "note": "; ".join(dict.fromkeys(self.notes)),
        }
        shift = goal.best_shift(matrix) if shifts else None
        return self._edited(matrix, shift) if done else None, row

    def _round(self, bar: float) -> tuple[Tensor, float, float] | None:
        """Choose how cautious to be on the samples held aside. Then fit again, on all of them."""
        goal, grid = self.objective, self.block.layer.grid
        assert grid is not None
        parts = integer_bounds(self.match.weight, grid, goal.op.weight(goal.reference == 0))
        scale, low, high = (goal.op.matrix(part).to(goal.reference) for part in parts)
        muted, steps = goal.importance[..., None] == 0, (goal.current / scale).round()
        bounds = IntegerBounds(
            scale, torch.where(muted, steps, low), torch.where(muted, steps, high)
        )

        error, regularization = self._choose(self._problem(bounds), bar)
        if goal.holdout is not goal.fit:
            goal.fit.absorb(goal.holdout)
        if (
            error >= bar
            or (matrix := self._problem(bounds).solve(regularization, sweeps=1)) is None
        ):
            self.notes.append("rounding did not help on the samples held aside")
            return None
        matrix = torch.where((matrix / scale).round() == steps, goal.current, matrix)
        return (matrix, regularization.damping, error) if self._can_store(matrix, None) else None

    def _choose(self, problem: GPTQSolver, bar: float) -> tuple[float, Regularization]:
        goal, best = self.objective, (math.inf, _TIMID)
        plenty = goal.fit.count / goal.fit.columns
        if goal.holdout is goal.fit and plenty < 0.5:
            regularizations = [_TIMID]
        elif plenty > ROWS_PER_COLUMN:
            regularizations = [_BOLD, _USUAL, _TIMID]
        else:
            regularizations = [_USUAL, _TIMID]
        for regularization in regularizations:
            # Timidity suits a layer's own error more than the model's, so it is a last resort.
            if regularization is _TIMID and best[0] < bar and plenty > 0.5:
                break
            if (matrix := problem.solve(regularization)) is not None:
                best = min(best, (goal.error(matrix, self.shifts), regularization))
        return best

    def _problem(self, bounds: IntegerBounds) -> GPTQSolver:
        goal = self.objective
        pooled = min(0.6, ROWS_PER_COLUMN * goal.fit.columns / goal.fit.count)
        gram, cross = goal.fit.system(centred=self.shifts)
        return GPTQSolver(goal.reference, bounds, gram, cross, math.prod(goal.op.kernel), pooled)

    def _can_store(self, matrix: Tensor, shift: Tensor | None) -> bool:
        try:
            shared = next(sharers(self.match, plan(self.match, self._edited(matrix, shift))), None)
            note = shared and f"it shares {shared[0].name!r} with {shared[1].name!r}"
        except ExtractionError as error:
            note = str(error).partition(". ")[0].rstrip(".")
        self.notes += [note] if note else []
        return not note

    def _edited(self, matrix: Tensor, shift: Tensor | None) -> Block:
        block, bias = copy.copy(self.block), self.block.bias
        weight = self.objective.op.weight(matrix).to(block.weight.dtype)
        block._parameters = {"weight": nn.Parameter(weight, False), "bias": bias}
        if shift is not None:
            total = shift.flatten() if bias is None else shift.flatten() + bias
            block.bias = nn.Parameter(total.to(weight.dtype), False)
        return block
