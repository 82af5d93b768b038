"""A block with the quantizer of its input."""

from __future__ import annotations

from torch import Tensor, nn

from ..ir.grid import Grid
from .block import Block


class Snap(nn.Module):
    """A quantizer on a block's input."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, x: Tensor) -> Tensor:
        return self.grid.snap(x)


class OnItsGrid(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        assert block.layer.input_grid is not None
        self.snap, self.block = Snap(block.layer.input_grid), block

    def forward(self, x: Tensor) -> Tensor:
        return self.block(self.snap(x))
