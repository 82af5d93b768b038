"""The step "scales": chooses a weight's scales and zero points, together with its integers."""

from torch import Tensor

from ..analysis.wiring import feeds_rectifier
from ..errors import ExtractionError
from ..extract.grid_edits import check_storable
from ..ir.find_quantizer import constant_grid
from ..ir.grid import Grid
from . import clipping
from .gptq import USUAL_DAMPING, GPTQSolver
from .objective import FEW_ROWS
from .problem import Candidate, LayerStep

_SHRINKAGE_WORTH = 1.4
"""How many times its least error a layer may have, to be rid of shrinkage."""


class Scales(LayerStep):
    name, turn, follows_shortcuts = "scales", 1, True

    def check(self) -> None:
        layer = self.layer
        layer.check_weight()
        for match in layer.matches:
            quantizer, grid = layer.program.weight_quantizer(match), match.layer.grid
            if {user for user, _ in quantizer.uses} - {other.node for other in layer.matches}:
                raise ExtractionError(f"it shares the quantizer {quantizer.name!r}")
            if match.bias is not None and constant_grid(match.bias):
                raise ExtractionError(
                    "its bias is quantized, on a grid that goes with the weight's"
                )
            assert grid is not None
            check_storable(layer.program, quantizer, grid.replace(scale=grid.scale * 2))

    def grid_for(self, grid: Grid, weight: Tensor, solver: GPTQSolver) -> Grid:
        layer, op = self.layer, self.layer.op
        importance = solver.energy * layer.goal.gain.square().view(op.groups, -1, 1)
        free_zero = layer.program.weight_quantizer(layer.match).has_free_zero_point
        return clipping.clipped_grid(grid, op.weight(weight), op.weight(importance), free_zero)

    def improve(self, draft: Candidate | None) -> Candidate | None:
        layer = self.layer
        if draft is None or draft.solver is None:  # The float weight, rounded to nearest.
            plain = layer.equations.solver(USUAL_DAMPING._replace(compensation=0.0))
            if plain is None:
                return None
            clipped = self.grid_for(layer.usable_grid, layer.goal.matrix, plain)
            return Candidate(layer.goal.matrix, clipped, layer.current.bias)
        solver, matrix, grid = draft.solver, draft.matrix, draft.grid
        assert grid is not None
        if clipping.has_scale_per_row(layer.op, grid):
            grid, matrix = clipping.best_widening(grid, solver, layer.storable)
        for _ in range(2 if grid.bits < 4 else 1):  # Coarse grids gain most from another.
            matrix = solver.descend(matrix, layer.storable.bounds(grid))
            grid, matrix = clipping.refitted(layer.op, grid, matrix, solver)
        return draft._replace(matrix=matrix, grid=grid)

    def vary(self, candidates: list[Candidate]) -> list[Candidate]:
        """The new weight without its shrinkage competes too."""
        fitted = candidates[-1]
        if not fitted.steps or (gains := self._lost_gains(fitted.matrix)) is None:
            return candidates
        assert fitted.grid is not None
        grid, matrix = clipping.amplified(self.layer.op, fitted.grid, fitted.matrix, gains)
        restored = self.layer.finished(fitted._replace(matrix=matrix, grid=grid))
        return [*candidates, restored._replace(leeway=_SHRINKAGE_WORTH)]

    def _lost_gains(self, matrix: Tensor) -> Tensor | None:
        """Least squares shrinks outputs towards their mean, which hurts where large ones count.

        A ReLU then cuts off too much, and no later layer can undo that. A classifier loses its
        top scores, which a few samples do not show.
        """
        goal = self.layer.goal
        if feeds_rectifier(goal.calls[0].pair.reference) and goal.blocking.count == 1:
            return goal.gains_for_spread(matrix, self.layer.centred)
        return goal.gains_for_peak(matrix) if goal.rows_per_column < FEW_ROWS else None


STEP = Scales
