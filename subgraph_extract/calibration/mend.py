"""Calibrates one layer: gathers its statistics, tries candidates, and keeps the best."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..graph.grid import Grid
from ..graph.program import evaluate
from ..modules.block import Block
from . import ranks, rounding
from .edits import plan, sharers
from .invert import invert
from .moments import Moments
from .noise import Noise
from .patches import Patches
from .twins import Pair

_CAUTIONS = [rounding.Caution(*values) for values in ((0.01, 1.0), (0.1, 0.6), (2.0, 1.0))]
_HELD_ASIDE = 4  # One sample in this many judges the candidates.
_ROWS_PER_COLUMN, _LEAST_ROWS = 4, 16384


class Mender:
    """Works where the quantized layer's own result is: before its batch norm."""

    def __init__(self, pair: Pair, steps: Collection[str], samples: int) -> None:
        self.match = pair.quantized
        exact, self.block = pair.blocks()
        self.patches = Patches(self.block)
        self.dtype = torch.promote_types(self.block.weight.dtype, torch.float32)
        self.notes: list[str] = []
        self.rounds = "rounding" in steps and self.block.layer.grid is not None
        self.shifts = "bias" in steps and self._can_store(self.block.weight.data, self._bias() + 1)

        (exact_gain, exact_shift), (gain, shift) = exact._coefficients(), self.block._coefficients()
        alive = gain != 0
        ratio = torch.where(alive, exact_gain / gain, 0)
        offset = torch.where(alive, (exact_shift - shift) / gain, 0) - self._bias()
        self.ratio, self.offset, self.importance = map(self._per_group, (ratio, offset, gain.square()))
        self.exact = self.patches.matrix((exact.weight * exact._spread(ratio)).to(self.dtype))
        self.current = self.patches.matrix(self.block.weight.data.to(self.dtype))
        self.coefficients = self._per_group(exact_gain), self._per_group(exact_shift)

        self.quota = math.ceil(max(_LEAST_ROWS, _ROWS_PER_COLUMN * self.exact.shape[2]) / samples)
        self.fit, self.aside = Moments(self.exact), Moments(self.exact)
        self.sums = [self.exact.new_zeros(self.exact[:, :, 0].shape, dtype=torch.float64), self.exact.new_zeros(self.exact[:, 0].shape, dtype=torch.float64)]
        self.totals = self.exact.new_zeros(3, dtype=torch.float64)
        """The count of all outputs, and the signal's energy in the fitted and the other rows."""

    def add(self, x: Tensor, y: Tensor, seed: int, samples: int) -> None:
        """`x` enters the quantized layer, and `y` leaves the float one, for a batch of `samples`."""
        x, y = (self.patches.batched(t.to(self.exact.device, self.dtype)) for t in (x, y))
        flat = y.flatten(2)
        self.sums[0] += flat.sum((0, 2)).view_as(self.ratio)
        self.sums[1] += self.patches.total(x)
        self.totals[0] += flat[:, 0].numel()
        chosen = torch.arange(flat[:, 0].numel())
        if len(chosen) > self.quota * samples:
            shuffled = torch.randperm(len(chosen), generator=torch.Generator().manual_seed(seed))
            chosen = shuffled[: self.quota * samples].sort().values
        aside = (chosen // flat.shape[2] + seed) % _HELD_ASIDE == 0
        for position, (moments, part) in enumerate([(self.fit, ~aside), (self.aside, aside)], 1):
            which, places = torch.unravel_index(chosen[part].to(x.device), flat[:, 0].shape)
            rows = self.patches.rows(x, y.shape, which, places)
            outputs = flat[which, :, places].unflatten(1, self.ratio.shape).transpose(0, 1)
            gain, shift = (t[:, None] for t in self.coefficients)
            self.totals[position] += (outputs * gain + shift).square().sum()
            wanted = outputs * self.ratio[:, None] + self.offset[:, None]
            moments.add(rows, wanted - rows @ self.exact.mT)

    def solve(self) -> tuple[Block | None, dict[str, Any]]:
        """The better block, if there is one, and the report's row."""
        self.fit.close()
        self.aside.close()
        ranks.add_up(*self.sums, self.totals)
        if not all(t.isfinite().all() for t in (*self.sums, self.fit.energy, self.aside.energy)):
            raise ExtractionError(f"{self.match.name!r} gets or gives NaN or infinity on this data.")
        judged = bool(self.fit.count and self.aside.count)
        if not judged:
            self.fit.absorb(self.aside)
        judge, signal = (self.aside, self.totals[2]) if judged else (self.fit, self.totals[1:].sum())
        before = self._error(judge, self.current, shifted=False)
        matrix, damping, after = self.current, None, self._error(judge, self.current, self.shifts)
        if self.rounds and judge.count and (best := self._round(judge, judged, after)):
            matrix, damping, after = best
        shifted = self.shifts and bool(self.totals[0])
        weight = self.patches.weight(matrix).to(self.block.weight.dtype)
        bias = self._bias() + self._shift(matrix).flatten() if shifted else None
        done = ["rounding"] * (damping is not None) + ["bias"] * shifted
        row = {
            "name": self.match.name,
            "steps": ", ".join(done) or "none",
            "changed": float((matrix != self.current).float().mean()),
            "damping": damping,
            "sqnr_before": Noise(float(signal), before).sqnr,
            "sqnr_after": Noise(float(signal), after).sqnr,
            "note": "; ".join(dict.fromkeys(self.notes)),
        }
        return self._edited(weight, bias) if done else None, row

    def _round(self, judge: Moments, judged: bool, bar: float) -> tuple[Tensor, float, float] | None:
        """Choose how cautious to be on the samples held aside. Then fit again, on all of them."""
        lattice, best = self._lattice(), (math.inf, _CAUTIONS[1])
        problem = self._problem(lattice)
        ratio = self.fit.count / self.fit.columns
        for caution in _CAUTIONS[not (judged and ratio > _ROWS_PER_COLUMN) :]:
            # The last suits a layer's own error more than the model's, so it is a last resort.
            if caution is _CAUTIONS[-1] and best[0] < bar and ratio > 0.5:
                break
            if (matrix := problem.solve(caution)) is not None:
                best = min(best, (self._error(judge, matrix, self.shifts), caution))
        if judged:
            self.fit.absorb(self.aside)
        error, caution = best
        if error >= bar or (matrix := self._problem(lattice).solve(caution, sweeps=1)) is None:
            self.notes.append("rounding did not help on the samples held aside")
            return None
        unmoved = (matrix - self.current).abs() < lattice.scale.abs() / 2
        matrix = torch.where(unmoved, self.current, matrix)
        weight = self.patches.weight(matrix).to(self.block.weight.dtype)
        return (matrix, caution.damping, error) if self._can_store(weight, None) else None

    def _problem(self, lattice: rounding.Lattice) -> rounding.Problem:
        pooled = min(0.6, 4 * self.fit.columns / self.fit.count)
        gram, cross = self.fit.system(centred=self.shifts)
        return rounding.Problem(self.exact, lattice, gram, cross, math.prod(self.patches.kernel), pooled)

    def _lattice(self) -> rounding.Lattice:
        """The grid, narrowed to what the source can store."""
        grid, weight = self.block.layer.grid, self.block.weight.data
        assert grid is not None
        scale, zero = grid.broadcast(weight)
        steps = grid.integers() - zero
        low, high = ((end - zero).expand_as(steps) for end in (grid.qmin, grid.qmax))
        axes = [axis for axis in range(steps.dim()) if axis != grid.axis]
        least, most = steps.amin(axes, keepdim=True), steps.amax(axes, keepdim=True)
        pinned = self.patches.weight(self.exact == 0) & (steps == 0) | self.block._spread(self.importance.flatten() == 0)
        if self._unreachable((steps / 2).trunc(), grid).any():  # The grid follows the extremes.
            low, high = torch.minimum(steps, least + 1), torch.maximum(steps, most - 1)
            pinned |= (steps == least) | (steps == most)
        nudged = torch.where(steps == 0, torch.where(high > 0, 1, -1), steps).clamp(low, high)
        pinned |= self._unreachable(nudged, grid)  # Pruned by a mask.
        bounds = (torch.where(pinned, steps, end) for end in (low, high))
        parts = (scale.expand_as(steps), *bounds)
        return rounding.Lattice(*(self.patches.matrix(part.to(self.dtype)) for part in parts))

    def _unreachable(self, steps: Tensor, grid: Grid) -> Tensor:
        node, (scale, _) = self.match.weight, grid.broadcast(steps)
        reached = evaluate(node, invert(node, steps * scale)) / scale
        return (reached - steps).abs() > grid._slack(self.block.weight.dtype)

    def _shift(self, matrix: Tensor) -> Tensor:
        """What brings each channel's mean error, over every position of every sample, to zero."""
        output, patch = (total / self.totals[0] for total in self.sums)
        shift = output * self.ratio + self.offset - (matrix.double() @ patch[..., None])[..., 0]
        return torch.where(self.importance > 0, shift, 0)

    def _error(self, moments: Moments, matrix: Tensor, shifted: bool) -> float:
        shift = self._shift(matrix) if shifted else torch.zeros_like(self.offset)
        return float((moments.error(matrix - self.exact, shift.to(self.dtype)) * self.importance).sum())

    def _can_store(self, weight: Tensor, bias: Tensor | None) -> bool:
        if bias is not None:  # A dead channel takes no shift.
            bias = torch.where(self.block._coefficients()[0] == 0, self._bias(), bias)
        try:
            for constant, user in sharers(self.match, plan(self.match, self._edited(weight, bias))):
                raise ExtractionError(f"it shares {constant.name!r} with {user.call or user.name!r}.")
        except ExtractionError as error:
            self.notes.append(str(error).partition(". ")[0].rstrip("."))
            return False
        return True

    def _edited(self, weight: Tensor, bias: Tensor | None) -> Block:
        block = copy.copy(self.block)
        block._parameters = {"weight": nn.Parameter(weight, False), "bias": self.block.bias}
        if bias is not None:
            block.bias = nn.Parameter(bias.to(weight.dtype), False)
        return block

    def _bias(self) -> Tensor:
        zeros = torch.zeros_like(self.block._coefficients()[0])
        return zeros if self.block.bias is None else zeros + self.block.bias

    def _per_group(self, values: Tensor) -> Tensor:
        return values.view(self.patches.groups, -1).to(self.dtype)
