"""The step "rounding": chooses a weight's integers, by GPTQ."""

from .gptq import HEAVY_DAMPING, LIGHT_DAMPING, USUAL_DAMPING, Regularization
from .objective import FEW_ROWS, MANY_ROWS
from .problem import Candidate, LayerStep


class Rounding(LayerStep):
    name, turn = "rounding", 0

    def check(self) -> None:
        self.layer.check_weight()

    def improve(self, draft: Candidate | None) -> Candidate | None:
        """The samples that were held out choose how far to trust the others."""
        layer, drafts = self.layer, list[Candidate]()
        grid = layer.usable_grid
        for regularization in self._regularizations():
            if (solver := layer.equations.solver(regularization)) is not None:
                grid = grid if drafts else layer.grid_for(grid, solver.ideal, solver)
                matrix = solver.round(layer.storable.bounds(grid))
                bias, damping = layer.bias_for(matrix), regularization.damping
                drafts.append(Candidate(matrix, grid, bias, damping=damping, solver=solver))
        if len(drafts) < 2:
            return next(iter(drafts), None)
        noises = [meter.noise for meter in layer.judge(drafts)]
        return drafts[noises.index(min(noises))]

    def _regularizations(self) -> list[Regularization]:
        plenty = self.layer.goal.rows_per_column
        if plenty >= FEW_ROWS:
            return [LIGHT_DAMPING, USUAL_DAMPING] if plenty > MANY_ROWS else [USUAL_DAMPING]
        if self.layer.can_choose:
            return [USUAL_DAMPING, HEAVY_DAMPING]
        return [HEAVY_DAMPING if plenty < 0.5 else USUAL_DAMPING]


STEP = Rounding
