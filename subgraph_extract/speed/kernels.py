"""Ways to run a folded block. All calls of oneDNN's float kernels are in this file."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ExtractionError
from ..frontends.modes import is_traced
from ..graph import ops
from ..modules.block import Block, folded
from ..released import Versioned
from .cuda_graph import CapturedGraph
from .integers import ByteGrid, IntegerLayer, geometry_of
from .watch import Watch

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_NO_ACTIVATION: Any = "none", [], ""


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=_CHANNELS_LAST.get(x.dim(), torch.contiguous_format))


class Kernel(Versioned, nn.Module):
    """Runs the layer its own way when it can, and as the block does on any other input."""

    def __init__(self, block: Block, example: Tensor) -> None:
        super().__init__()
        self.block, self.example_shape = block, tuple(block.before_layer(example).shape)
        self.example_dtype = example.dtype
        self._cache: tuple[Any, Any] = None, None

    def forward(self, x: Tensor) -> Tensor:
        block: Any = self._modules["block"]  # Attribute look-up on a module costs a microsecond.
        if x.dim() != len(self.example_shape) or x.dtype != self.example_dtype:
            return block(x)
        return block.after_layer(self.run(block, block.before_layer(x)))

    def run(self, block: Block, x: Tensor) -> Tensor:
        return block.op(x, block.weight, block.bias)

    def unaccelerated(self) -> nn.Module:
        """What to export in this module's place."""
        return self.block

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": (None, None)}


class _Prepared(Kernel):
    """Derives something from the weight, and again whenever that is changed, moved or loaded."""

    def run(self, block: Block, x: Tensor) -> Tensor:
        weight: Any = block._parameters["weight"]
        special = x.requires_grad or weight.requires_grad or is_traced()
        if special or not self.suits(x) or x.device != weight.device or x.dtype != weight.dtype:
            return super().run(block, x)
        tensors = block._parameters.values()
        if self._cache[0] is None or not self._cache[0].is_unchanged(tensors):
            prepared = self.prepare(block, x)
            self._cache = Watch(tensors), prepared
        return self._cache[1](x)

    def suits(self, x: Tensor) -> bool:
        return x.is_cpu and x.numel() > 0

    def prepare(self, block: Block, x: Tensor) -> Callable[[Tensor], Tensor]:
        raise NotImplementedError


class ChannelsLast(Kernel):
    def __init__(self, block: Block, example: Tensor) -> None:
        super().__init__(block, example)
        block.weight.data = block.weight.data.to(memory_format=_CHANNELS_LAST[block.weight.dim()])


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
        return (
            F.linear(pixels.flatten(0, -2), block.weight.flatten(1), block.bias)
            .unflatten(0, pixels.shape[:-1])
            .movedim(-1, 1)
        )


class Prepacked(_Prepared):
    """oneDNN, with the weight reordered once instead of on every call."""

    def prepare(self, block: Block, x: Tensor) -> Callable[[Tensor], Tensor]:
        dnn: Any = torch.ops.mkldnn
        weight, shape = block.weight.data, self.example_shape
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
        op, arguments = op.default, (packed, _copy(block.bias), *geometry, *_NO_ACTIVATION)
        return lambda x: op(channels_last(x) if geometry else x, *arguments)


class Int8(_Prepared):
    """Puts the input on its grid, and multiplies integers. The result is float32."""

    def prepare(self, block: Block, x: Tensor) -> Callable[[Tensor], Tensor]:
        if (grid := ByteGrid.of(block.layer.input_grid)) is None:
            raise ExtractionError("int8 needs an input of at most 8 bits, with one scale.")
        layer = IntegerLayer(block, self.example_shape, grid)
        return lambda x: layer(grid.to_bytes(x))


class CudaGraph(_Prepared):
    """Replays the recorded kernels for inputs of the example's shape, and copies the result out."""

    def __init__(self, block: Block, example: Tensor) -> None:
        super().__init__(block, example)
        block.weight.data = channels_last(block.weight.data)

    def suits(self, x: Tensor) -> bool:
        return x.is_cuda and x.shape == self.example_shape and not torch.is_autocast_enabled()

    def prepare(self, block: Block, x: Tensor) -> Callable[[Tensor], Tensor]:
        op, weight, bias = block.op, _copy(block.weight), _copy(block.bias)
        return CapturedGraph(lambda x: op(channels_last(x), weight, bias))


KERNELS: dict[str, type[Kernel]] = {
    "channels_last": ChannelsLast,
    "matmul": Pointwise,
    "prepacked": Prepacked,
    "int8": Int8,
    "cuda_graph": CudaGraph,
}


def suited(block: Block, x: Tensor) -> list[str]:
    """The names of the ways to run a block that are worth a try."""
    conditions = {
        "folded": True,
        "channels_last": block.weight.dim() > 3,
        "matmul": block.weight.dim() > 2 and block.op.taps == 1,
        "prepacked": x.is_cpu,
        "int8": x.is_cpu,
        "cuda_graph": x.is_cuda,
    }
    return [name for name, holds in conditions.items() if holds]


def made(name: str, block: Block, example: Tensor) -> nn.Module:
    """From a copy of the block."""
    twin = folded(copy.deepcopy(block))
    return (twin if name == "folded" else KERNELS[name](twin, example)).eval()


def _copy(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().clone()
