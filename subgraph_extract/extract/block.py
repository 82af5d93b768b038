"""The standalone module for one layer."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import ExtractionError, GuardError
from ..ir.channel_affine import ChannelAffine
from ..ir.grid import Grid, fits, on_device, product_type, scaled, with_integers
from ..ir.layers import Layer
from ..ir.linear_op import LinearOp
from ..released import Versioned
from ..support.devices import at_least_float32, widest_float
from .affine import Affine, FrozenBatchNorm


class Block(Versioned, nn.Module):
    """Padding, the layer's functional call, any per-channel steps, and the batch norm.

    The weight is the value after its quantizers. Parameters are frozen until `requires_grad_()`.
    """

    bias: nn.Parameter | None
    input_names, output_names = ["x"], ["output"]
    requantized = False
    """Whether `layer.grid` is no longer the source's."""

    def __init__(
        self,
        layer: Layer,
        weight: Tensor,
        bias: Tensor | None,
        geometry: dict[str, Any],
        pad: nn.Module | None = None,
        affine: Affine | None = None,
        batchnorm: FrozenBatchNorm | Affine | None = None,
    ) -> None:
        super().__init__()
        self.layer, self.geometry = layer, geometry
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.pad, self.affine, self.batchnorm = pad, affine, batchnorm
        self.foldable = True
        """Whether the batch norm scales the layer's own channels."""
        self.holds_norm = False
        """Whether the batch norm is inside, frozen or folded."""
        self.folded_gain: Tensor | None = None
        """The gain that went into the weight."""
        self.folded_rank: int | None = None
        """Set when a batch norm was folded: on an input of another rank it had another axis."""
        self.source_inputs: Any = None
        """The shapes of the source's inputs, with which `write_back` runs it."""

    def forward(self, x: Tensor) -> Tensor:
        return self.after_layer(self.op(self.before_layer(x), self.weight, self.bias))

    @property
    def op(self) -> LinearOp:
        return LinearOp(self.layer.kind, self.layer.weight_shape, self.geometry)

    @property
    def grid(self) -> Grid | None:
        """The grid that `weight` lies on now, after any folding or editing, or `None`."""
        grid = unfolded_grid(self)
        if grid is None or self.folded_gain is None:
            return grid
        return scaled(grid, folded_gain(self))

    @torch.no_grad()
    def requantize(self, grid: Grid) -> Self:
        """Put the weight on a grid like `self.grid`. `write_back` then stores both."""
        if not isinstance(grid, Grid) or not fits(grid, self.weight.shape):
            raise ExtractionError(
                f"The grid does not fit the weight of {self.layer.name!r}. "
                "Make it with block.grid.replace(), or block.layer.grid.replace()."
            )
        grid = on_device(grid, self.weight.device)
        stored = grid.scale.to(product_type(grid, grid.scale.dtype)).to(grid.scale.dtype)
        grid = dataclasses.replace(grid, scale=stored, stored=None)
        gain: Any = 1.0
        if self.folded_gain is not None:
            gain = folded_gain(self).to(grid.scale.dtype)
            grid = _unfolded(grid, self, torch.where(gain == 0, 1, gain))
        unfolded = (self.weight / gain).nan_to_num()
        snapped = grid.snap(unfolded.to(at_least_float32(unfolded.dtype)))
        self.weight.copy_(snapped * gain)
        self.layer = dataclasses.replace(self.layer, grid=with_integers(grid, snapped))
        self.requantized = True
        return self

    def before_layer(self, x: Tensor) -> Tensor:
        if self.folded_rank is not None and x.dim() != self.folded_rank:
            raise GuardError(
                f"The batch norm of {self.layer.name!r} was folded for inputs of "
                f"{self.folded_rank} dimensions, not {x.dim()}. Add a batch axis, or use "
                'batchnorm="frozen".'
            )
        return x if self.pad is None else self.pad(x)

    def after_layer(self, y: Tensor) -> Tensor:
        y = y if self.affine is None else self.affine(y)
        return y if self.batchnorm is None else self.batchnorm(y)

    def extra_repr(self) -> str:
        return f"{self.layer.name!r}, {self.layer.kind}, weight={tuple(self.weight.shape)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The layer's grids go where the weight does, and keep their types."""
        super()._apply(fn, recurse)
        grids = {key: getattr(self.layer, key) for key in ("grid", "input_grid")}
        moved: Any = {
            key: grid and on_device(grid, self.weight.device) for key, grid in grids.items()
        }
        if moved != grids:
            self.layer = dataclasses.replace(self.layer, **moved)
        return self

    def small_input_shape(self) -> tuple[int, ...]:
        """For reading a graph that holds this block, when there are no example inputs."""
        return self.op.small_input_shape()


def foldable_steps(block: Block) -> ChannelAffine:
    """All that follows the layer's call and could go into its weight and bias."""
    total = ChannelAffine.identity(block.op.channels, block.weight.device)
    if block.affine is not None:
        total = total.then(block.affine.coefficients())
    if block.batchnorm is not None and block.foldable:
        total = total.then(block.batchnorm.coefficients())
    return total


def folded_gain(block: Block) -> Tensor:
    """The gain that went into the weight, shaped to multiply it."""
    assert block.folded_gain is not None
    device = block.weight.device
    return block.op.spread(block.folded_gain.to(device, widest_float(device)))


def unfolded_grid(block: Block) -> Grid | None:
    """The source's grid, with the integers that the block's weight has now."""
    if block.layer.grid is None:
        return None
    weight = block.weight.detach()
    if block.folded_gain is not None:
        gain = folded_gain(block)
        weight = torch.where(gain == 0, weight, weight / gain).to(weight.dtype)
    return with_integers(block.layer.grid, weight)


def _unfolded(grid: Grid, block: Block, gain: Tensor) -> Grid:
    """What the source must have for a folded block to have `grid`."""
    old = block.layer.grid
    same_layout = old and (old.axis, old.group_size) == (grid.axis, grid.group_size)
    if old is None or not same_layout or old.axis is None:
        raise ExtractionError(
            f"{block.layer.name!r} has its batch norm folded into its scales, in a way that its "
            'quantizer cannot. Requantize the block that batchnorm="frozen" gives.'
        )
    gain = gain.expand_as(block.weight)
    if old.group_size is None:
        gain = gain.movedim(old.axis, 0).flatten(1)[:, 0]
    else:
        gain = gain.unflatten(old.axis, (-1, old.group_size)).select(old.axis + 1, 0)
    mirrored = grid.qmin + grid.qmax - grid.zero_point
    stays = (gain * old.scale > 0) | (grid.zero_point == old.zero_point)
    zero = torch.where(stays, grid.zero_point, mirrored)
    scale = grid.scale / gain.abs() * old.scale.sign()
    return dataclasses.replace(grid, scale=scale, zero_point=zero, eps=old.eps)


def folded(block: Block) -> Block:
    """A block with its per-channel steps in its weight and bias. It shares what is unchanged."""
    norm = block.batchnorm if block.foldable else None
    if norm is None and block.affine is None:
        return block
    steps = foldable_steps(block)
    weight, bias = steps.fold(block.op, block.weight, block.bias)
    kept = None if block.foldable else block.batchnorm
    pad = copy.deepcopy(block.pad)
    result = Block(block.layer, weight, bias, block.geometry, pad, None, kept)
    result.foldable, result.source_inputs = block.foldable, block.source_inputs
    result.requantized = block.requantized
    result.folded_gain, result.holds_norm = steps.gain.cpu(), block.holds_norm
    result.folded_rank = weight.dim() if isinstance(norm, FrozenBatchNorm) else None
    return result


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
