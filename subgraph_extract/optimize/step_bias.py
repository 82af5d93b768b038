"""The step "bias": removes each channel's mean error."""

from torch import Tensor

from ..errors import ExtractionError
from ..ir.find_quantizer import constant_grid
from .problem import Candidate, LayerStep


class Bias(LayerStep):
    name, turn, takes_the_mean = "bias", 2, True

    def check(self) -> None:
        layer = self.layer
        if any(match.bias is None and not match.chain for match in layer.matches):
            raise ExtractionError("it has no bias or batch norm")
        if any(match.bias and constant_grid(match.bias) for match in layer.matches[1:]):
            raise ExtractionError("its bias is quantized, on a grid that goes with each call")
        moved = self._on_its_grid(layer.current.bias + (layer.goal.gain != 0))
        layer.check_storable(layer.blocks_for(layer.current._replace(bias=moved)))

    def bias_for(self, matrix: Tensor, bias: Tensor) -> Tensor:
        return self._on_its_grid(self.layer.goal.best_bias(matrix))

    def vary(self, candidates: list[Candidate]) -> list[Candidate]:
        """The old weight with a new bias competes too."""
        current, *others = candidates
        bias = self.bias_for(current.matrix, current.bias)
        return [current, current._replace(bias=bias, steps=frozenset({self.name})), *others]

    def _on_its_grid(self, bias: Tensor) -> Tensor:
        grid = self.layer.match.bias and constant_grid(self.layer.match.bias)
        return grid.snap(bias) if grid else bias


STEP = Bias
