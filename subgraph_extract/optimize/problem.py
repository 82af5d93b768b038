"""Calibrates one layer: lets each step offer candidates, and keeps the one that helps most."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..analysis.layer_pair import LayerPair
from ..analysis.sqnr import SQNRMeter
from ..errors import ExtractionError, first_sentence
from ..extract.block import Block
from ..extract.layer_edits import plan_together, sharers
from ..ir.find_quantizer import constant_site
from ..ir.grid import Grid, with_integers
from ..ir.node import constants_of
from ..ir.program import Program
from ..report import Row
from ..support.memory import raise_if_out_of_memory
from .bounds import StorableWeights, usable
from .gptq import GPTQSolver, NormalEquations
from .hessian import Blocking
from .objective import Example, Objective

Examples = Callable[[], Iterable[Example]]
Changes = dict[str, Any]
"""Those fields of a `Candidate` in which it differs from the layer as it is."""


class Candidate(NamedTuple):
    """A weight matrix and a bias for the layer, with the names of the steps that made them."""

    matrix: Tensor
    grid: Grid | None
    bias: Tensor
    steps: frozenset[str] = frozenset()
    damping: float | None = None
    solver: GPTQSolver | None = None
    """Set while its integers may still be chosen again."""
    leeway: float = 1.0
    """How many times the least error it may have, and still be preferred."""


class LayerStep:
    """One kind of change to a layer. Each method has a default that changes nothing."""

    name: ClassVar[str]
    turn: ClassVar[int]
    """Steps improve a weight in this order."""
    takes_the_mean: ClassVar[bool] = False
    """Whether it removes the mean error, so that the weight need not."""
    follows_shortcuts: ClassVar[bool] = False
    """Whether the layer can make up for the error of a tensor that it is added to."""

    def __init__(self, layer: LayerProblem) -> None:
        self.layer = layer

    def check(self) -> None:
        """Raise if the model could not store this step's result."""

    def grid_for(self, grid: Grid, weight: Tensor, solver: GPTQSolver) -> Grid:
        """The grid on which to round a weight matrix."""
        return grid

    def bias_for(self, matrix: Tensor, bias: Tensor) -> Tensor:
        return bias

    def improve(self, draft: Candidate | None) -> Candidate | None:
        """A new weight, from that of the steps before, if they made one."""
        return draft

    def vary(self, candidates: list[Candidate]) -> list[Candidate]:
        """The layer as it is comes first."""
        return candidates


class LayerProblem:
    """One weight, with all the calls that use it."""

    def __init__(
        self,
        program: Program,
        calls: list[LayerPair],
        steps: Iterable[type[LayerStep]],
        blocking: Blocking,
    ) -> None:
        self.program, self.notes = program, list[str]()
        self.matches = [pair.quantized for pair in calls]
        self.goal = goal = Objective(calls, blocking)
        self.match, self.block, self.op = self.matches[0], goal.block, goal.op
        matrix = self.op.matrix(self.block.weight.data.to(goal.matrix))
        self.current = Candidate(matrix, self.block.layer.grid, goal.bias)
        asked = [kind(self) for kind in steps]
        self.steps = [step for step in asked if self._passes(step.name, step.check)]
        """Those whose result the model can store."""
        self.can_choose = False
        """Whether there are samples to judge on that were not fitted."""
        if self.steps and blocking.count > 1:
            self.notes.append(
                f"its Hessian was cut into {blocking.count} blocks, to fit memory_budget"
            )

    def solve(self, fitted: Examples, holdout: Examples | None) -> tuple[Changes | None, Row]:
        """What makes the layer better, if anything does, and the report's row."""
        if self.steps and not self.goal.fit(fitted()):
            self.steps = []
            self.notes.append("none of the fitted samples reach it")
        if not self.steps:
            return None, self._row(self.current, None, None)
        self._judged, self.can_choose = holdout or fitted, holdout is not None
        candidates = self._candidates()
        meters = self.judge(candidates)
        best = _choice(candidates, meters)
        chosen = candidates[best]
        if failed := [step.name for step in self.steps if step.name not in chosen.steps]:
            self.notes.append(f"{', '.join(failed)}: it did not help")
        blocks = self.blocks_for(chosen) if chosen.steps else {}
        check = functools.partial(self.check_storable, blocks)
        if chosen.grid is self.current.grid and not self._passes(self._names(chosen), check):
            return None, self._row(self.current, meters[0].sqnr, meters[0].sqnr)
        figures = (meters[0].sqnr, meters[best].sqnr) if meters[0].signal else (None, None)
        changes = {
            field: new
            for field in ("matrix", "grid", "bias")
            if (new := getattr(chosen, field)) is not getattr(self.current, field)
        }
        return changes if chosen.steps else None, self._row(chosen, *figures)

    def blocks_with(self, changes: Changes) -> dict[str, Block]:
        return self.blocks_for(self.current._replace(**changes))

    def judge(self, candidates: list[Candidate]) -> list[SQNRMeter]:
        return self.goal.judge(self._judged, [(x.matrix, x.bias) for x in candidates])

    @property
    def centred(self) -> bool:
        return any(step.takes_the_mean for step in self.steps)

    @functools.cached_property
    def equations(self) -> NormalEquations:
        return self.goal.equations(self.centred)

    @functools.cached_property
    def storable(self) -> StorableWeights:
        assert self.current.grid is not None
        zeros = (self.goal.target.weight == 0) & self.op.spread(self.goal.gain != 0)
        return StorableWeights(self.op, self.match.weight, self.current.grid, zeros)

    @property
    def usable_grid(self) -> Grid:
        assert self.current.grid is not None
        return usable(self.current.grid)

    def grid_for(self, grid: Grid, weight: Tensor, solver: GPTQSolver) -> Grid:
        for step in self.steps:
            grid = step.grid_for(grid, weight, solver)
        return grid

    def bias_for(self, matrix: Tensor) -> Tensor:
        bias = self.current.bias
        for step in self.steps:
            bias = step.bias_for(matrix, bias)
        return bias

    def finished(self, draft: Candidate) -> Candidate:
        """On its grid. A channel that its batch norm multiplies by zero keeps its weights."""
        grid, whole, matrix = draft.grid, self.current.grid, draft.matrix
        assert grid is not None and whole is not None
        if draft.solver is not None:
            matrix = draft.solver.descend(matrix, self.storable.bounds(grid))
        muted = (self.goal.gain == 0).view(self.op.groups, -1, 1)
        weight = self.op.weight(torch.where(muted, self.current.matrix, matrix))
        matrix = self.op.matrix(grid.snap(weight).to(self.block.weight.dtype).to(weight.dtype))
        if grid.scale is not whole.scale:
            whole = dataclasses.replace(grid, qmin=whole.qmin, qmax=whole.qmax)
        steps = frozenset(step.name for step in self.steps)
        return Candidate(matrix, whole, self.bias_for(matrix), steps, draft.damping)

    def blocks_for(self, candidate: Candidate) -> dict[str, Block]:
        """By the name of each call. Where they have biases of their own, all move alike."""
        dtype, blocks = self.block.weight.dtype, {}
        weight = self.op.weight(candidate.matrix).to(dtype)
        for call in self.goal.calls:
            block = blocks[call.pair.quantized.name] = copy.copy(call.block)
            block._parameters = {"weight": nn.Parameter(weight, False), "bias": call.block.bias}
            if candidate.bias is not self.current.bias:
                bias = candidate.bias + (call.bias - self.current.bias)
                block.bias = nn.Parameter(bias.to(dtype), False)
            if candidate.grid is not None and candidate.grid is not self.current.grid:
                grid = with_integers(candidate.grid, weight)
                block.layer, block.requantized = dataclasses.replace(block.layer, grid=grid), True
        return blocks

    def check_storable(self, blocks: dict[str, Block]) -> None:
        plan_together({self.program.matches[name]: block for name, block in blocks.items()})

    def check_weight(self) -> None:
        """Whether the weight can change at all."""
        if self.current.grid is None:
            found = self.program.quantizers.get(f"{self.match.name}.weight")
            raise ExtractionError(found.quantizer.note if found else "its weight is not quantized")
        if (site := constant_site(self.match.weight)) and site.skips:
            raise ExtractionError(f"in {site.node.dtype}, its quantizer skips some integers")
        (stored, *_) = constants_of(self.match.weight)
        other = -stored.value if stored.value.is_floating_point() else ~stored.value
        own = {node for match in self.matches for node in (match.node, *match.chain)}
        for constant, user in sharers(self.match, {stored: other}):
            if user not in own:
                raise ExtractionError(f"it shares {constant.name!r} with {user.name!r}")

    def _candidates(self) -> list[Candidate]:
        draft = None
        for step in sorted(self.steps, key=lambda step: step.turn):
            draft = step.improve(draft)
        candidates = [self.current] + ([self.finished(draft)] if draft else [])
        for step in self.steps:
            candidates = step.vary(candidates)
        return candidates

    def _names(self, candidate: Candidate) -> str:
        return ", ".join(step.name for step in self.steps if step.name in candidate.steps)

    def _row(self, candidate: Candidate, before: float | None, after: float | None) -> Row:
        changed, old, new = 0.0, self.current.grid, candidate.grid
        if old is not None and new is not None and candidate.matrix is not self.current.matrix:
            found = with_integers(new, self.op.weight(candidate.matrix))
            changed = float((found.integers() != old.integers()).float().mean()) if found else 1.0
        figures = changed, candidate.damping, before, after
        return report_row(self.match.name, self._names(candidate), self.notes, *figures)

    def _passes(self, step: str, check: Callable[[], None]) -> bool:
        try:
            check()
        except ExtractionError as error:
            raise_if_out_of_memory(error)
            self.notes.append(f"{step}: {first_sentence(error)}")
            return False
        return True


def _choice(candidates: list[Candidate], meters: list[SQNRMeter]) -> int:
    """The least error. The last candidate may have more, by its leeway, if it beats those that
    keep the old weight.
    """
    noises, last = [meter.noise for meter in meters], len(meters) - 1
    if not meters[0].signal:  # No held-out sample reaches the layer.
        return last
    kept = [n for n, x in zip(noises, candidates, strict=True) if x.matrix is candidates[0].matrix]
    is_near = noises[last] < min(*kept, candidates[last].leeway * min(noises))
    return last if is_near else noises.index(min(noises))


def report_row(
    name: str,
    steps: str,
    notes: Iterable[str],
    changed: float | None = None,
    damping: float | None = None,
    sqnr_before: float | None = None,
    sqnr_after: float | None = None,
) -> Row:
    return {
        "name": name,
        "label": name,
        "steps": steps or "none",
        "changed": changed,
        "damping": damping,
        "sqnr_before": sqnr_before,
        "sqnr_after": sqnr_after,
        "note": "; ".join(notes),
    }


def undone(row: Row) -> Row:
    if row["steps"] == "none":
        return row
    figures = {"changed": row["changed"] and 0.0, "damping": None, "sqnr_after": row["sqnr_before"]}
    note = "; ".join(filter(None, ["undone: the model's output got worse", row["note"]]))
    return row | figures | {"steps": "none", "note": note}
