"""Ways to run one block. All calls of oneDNN's float kernels are in this file.

A kernel is part of an engine, so its weight never changes, and it never needs gradients.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ExtractionError
from ..extract.block import Block, folded
from ..ir import ops
from .integers import NO_ACTIVATION, ByteGrid, IntegerLayer, geometry_of

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=_CHANNELS_LAST.get(x.dim(), torch.contiguous_format))


class Kernel(nn.Module):
    """A folded block. Subclasses make the layer's own call in other ways."""

    def __init__(self, block: Block, example: Tensor) -> None:
        super().__init__()
        self.block = folded(copy.deepcopy(block))
        self.shape = tuple(block.before_layer(example).shape)

    def forward(self, x: Tensor) -> Tensor:
        block: Any = self._modules["block"]  # Attribute look-up on a module costs a microsecond.
        if x.dim() != len(self.shape) or not x.numel():
            return block(x)
        return block.after_layer(self.run(block, block.before_layer(x)))

    def run(self, block: Block, x: Tensor) -> Tensor:
        return block.op(x, block.weight, block.bias)


class ChannelsLast(Kernel):
    def __init__(self, block: Block, example: Tensor) -> None:
        super().__init__(block, example)
        weight = self.block.weight
        weight.data = weight.data.to(memory_format=_CHANNELS_LAST[weight.dim()])


class Pointwise(Kernel):
    """A 1 x 1 convolution as one matrix product, on whichever layout the input has."""

    def __init__(self, block: Block, example: Tensor) -> None:
        super().__init__(block, example)
        plain = block.layer.kind in ops.CONVOLUTIONS and block.geometry["groups"] == 1
        if not plain or block.weight[0, 0].numel() > 1 or any(block.geometry["padding"]):
            raise ExtractionError("It is not a plain 1 x 1 convolution.")
        self.strides: Any = (..., *(slice(None, None, step) for step in block.geometry["stride"]))

    def run(self, block: Block, x: Tensor) -> Tensor:
        pixels = x[self.strides].movedim(1, -1)
        rows = F.linear(pixels.flatten(0, -2), block.weight.flatten(1), block.bias)
        return rows.unflatten(0, pixels.shape[:-1]).movedim(-1, 1)


class Prepacked(Kernel):
    """oneDNN, with the weight reordered once instead of on every call."""

    _call: Any = None
    """Made on first use, because a packed weight cannot be copied into a region."""

    def run(self, block: Block, x: Tensor) -> Tensor:
        if self._call is None:
            self._call = self._packed(block)
        op, arguments = self._call
        return op(channels_last(x) if block.geometry else x, *arguments)

    def _packed(self, block: Block) -> tuple[Any, tuple[Any, ...]]:
        dnn: Any = torch.ops.mkldnn
        weight, shape = block.weight.data, self.shape
        if block.layer.kind == "linear":
            op, geometry = dnn._linear_pointwise, []
            packed = dnn._reorder_linear_weight(weight, max(1, torch.Size(shape[:-1]).numel()))
        elif block.op.transposed:
            op = dnn._convolution_transpose_pointwise
            geometry = geometry_of(
                block, ["padding", "output_padding", "stride", "dilation", "groups"]
            )
            packed = dnn._reorder_convolution_transpose_weight(weight, *geometry, shape)
        else:
            op = dnn._convolution_pointwise
            geometry = geometry_of(block, ["padding", "stride", "dilation", "groups"])
            packed = dnn._reorder_convolution_weight(weight, *geometry, shape)
        return op.default, (packed, block.bias, *geometry, *NO_ACTIVATION)


class Int8(Kernel):
    """Puts the input on its grid, and multiplies integers. The result is float32."""

    def __init__(self, block: Block, example: Tensor) -> None:
        super().__init__(block, example)
        if (grid := ByteGrid.of(block.layer.input_grid)) is None:
            raise ExtractionError("int8 needs an input of at most 8 bits, with one scale.")
        self.layer = IntegerLayer(self.block, self.shape, grid)

    def run(self, block: Block, x: Tensor) -> Tensor:
        return self.layer(self.layer.entering.to_bytes(x))


KERNELS: dict[str, type[Kernel]] = {
    "folded": Kernel,
    "channels_last": ChannelsLast,
    "matmul": Pointwise,
    "prepacked": Prepacked,
    "int8": Int8,
}


def float_kernels(block: Block, x: Tensor) -> list[str]:
    """The names of those that are worth a try."""
    conditions = {
        "folded": True,
        "channels_last": block.weight.dim() > 3,
        "matmul": block.weight.dim() > 2 and block.op.taps == 1,
        "prepacked": x.is_cpu,
    }
    return [name for name, holds in conditions.items() if holds]
