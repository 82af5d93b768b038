"""Work on activations that are bytes. All calls of oneDNN's integer kernels are in this file."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..extract.block import Block
from ..ir.grid import Grid

NO_ACTIVATION: Any = "none", [], ""


class ByteGrid(NamedTuple):
    """Values are `(byte - zero) * scale`, with bytes up to `top`."""

    scale: float
    zero: int
    top: int

    @staticmethod
    def of(grid: Grid | None) -> ByteGrid | None:
        if grid is None or grid.bits > 8 or grid.axis is not None or not grid.scale.is_cpu:
            return None
        found = ByteGrid(float(grid.scale), int(grid.zero_point) - grid.qmin, grid.qmax - grid.qmin)
        return found if found.scale > 0 and 0 <= found.zero <= found.top else None

    def to_bytes(self, x: Tensor) -> Tensor:
        """Torch's kernel rounds to int32 before it clips, so huge values would wrap round."""
        clipped = x.clamp(-self.zero * self.scale, (self.top - self.zero) * self.scale)
        return _as_bytes(torch.quantize_per_tensor(clipped, self.scale, self.zero, torch.quint8))

    def to_floats(self, x: Tensor) -> Tensor:
        floats = x.float()
        return (floats.sub_(self.zero) if self.zero else floats).mul_(self.scale)

    def limited(self, x: Tensor) -> Tensor:
        return x if self.top == 255 else x.clamp_(max=self.top)

    def pooled(self, pool: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """On plain bytes in channels-last layout, torch cannot pool more than 127 positions."""
        return _as_bytes(pool(self.as_quantized(x), *args, **kwargs))

    def as_quantized(self, x: Tensor) -> Tensor:
        """The same memory, as the tensor type that torch's own integer operators take."""
        view = torch._empty_affine_quantized(
            [0], scale=self.scale, zero_point=self.zero, dtype=torch.quint8
        )
        return view.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


class IntegerLayer(nn.Module):
    """A block's layer, on bytes. It gives bytes on the grid `leaving`, or else float32."""

    def __init__(
        self, block: Block, shape: Any, entering: ByteGrid, leaving: ByteGrid | None = None
    ) -> None:
        super().__init__()
        grid = block.grid
        if grid is None or block.op.transposed:
            raise ExtractionError("int8 needs a convolution or linear layer with a grid.")
        integers = grid.integers()
        steps = integers - grid.broadcast(integers)[1]
        if grid.axis or grid.group_size or (steps != steps.char()).any():
            raise ExtractionError("int8 needs bytes, with one scale in all or per output channel.")
        self.steps, self.scales = steps.char(), grid.scale.float().expand(len(steps)).contiguous()
        self.bias = None if block.bias is None else block.bias.detach().clone()
        names = () if block.layer.kind == "linear" else ("stride", "padding", "dilation", "groups")
        self.geometry = geometry_of(block, names)
        self.shape, self.entering, self.leaving = shape, entering, leaving
        self._call: Any = None

    def forward(self, x: Tensor) -> Tensor:
        if self._call is None:
            self._call = self._prepared()
        op, arguments = self._call
        y = op(x, *arguments)
        return y if self.leaving is None else self.leaving.limited(y)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_call": None}

    def _prepared(self) -> tuple[Any, tuple[Any, ...]]:
        dnn: Any = torch.ops.onednn
        scale, zero, _ = self.entering
        if self.geometry:
            op = dnn.qconv_pointwise
            packed = dnn.qconv_prepack(
                self.steps, self.scales, scale, zero, *self.geometry, self.shape
            )
        else:
            op, packed = dnn.qlinear_pointwise, dnn.qlinear_prepack(self.steps, self.shape)
        weight = packed, self.scales, torch.zeros(len(self.steps), dtype=torch.int64), self.bias
        result = (1.0, 0, torch.float32) if self.leaving is None else (*self.leaving[:2], None)
        return op.default, (scale, zero, *weight, *self.geometry, *result, *NO_ACTIVATION)


class IntegerAdd(nn.Module):
    def __init__(self, first: ByteGrid, second: ByteGrid, leaving: ByteGrid) -> None:
        super().__init__()
        self.grids = first, second, leaving

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        first, second, leaving = self.grids
        add: Any = torch.ops.quantized.add
        total = add.default(
            first.as_quantized(x), second.as_quantized(y), leaving.scale, leaving.zero
        )
        return leaving.limited(_as_bytes(total))


def geometry_of(block: Block, names: Any) -> list[Any]:
    if isinstance(block.geometry.get("padding"), str):
        raise ExtractionError("oneDNN takes no padding by name.")
    return [block.geometry[name] for name in names]


def _as_bytes(quantized: Tensor) -> Tensor:
    """The same memory. `int_repr()` would copy it."""
    view = torch.empty(0, dtype=torch.uint8)
    return view.set_(quantized.untyped_storage(), 0, quantized.shape, quantized.stride())
