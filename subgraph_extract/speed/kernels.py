"""Ways to run a folded block. All of the library's calls into oneDNN are in this file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ExtractionError
from ..graph import ops
from ..modules.block import Block
from ..released import Versioned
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
        special = x.requires_grad or weight.requires_grad or torch.compiler.is_compiling()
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
            geometry = _geometry(block, "padding output_padding stride dilation groups")
            packed = dnn._reorder_convolution_transpose_weight(weight, *geometry, shape)
        else:
            op = dnn._convolution_pointwise
            geometry = _geometry(block, "padding stride dilation groups")
            packed = dnn._reorder_convolution_weight(weight, *geometry, shape)
        op, arguments = op.default, (packed, _copy(block.bias), *geometry, *_NO_ACTIVATION)
        return lambda x: op(channels_last(x) if geometry else x, *arguments)


class Int8(_Prepared):
    """Puts the input on its grid, and multiplies integers. The result is float32."""

    def prepare(self, block: Block, x: Tensor) -> Callable[[Tensor], Tensor]:
        dnn: Any = torch.ops.onednn
        grid, inputs = block.grid, block.layer.input_grid
        if grid is None or inputs is None or block.op.transposed:
            raise ExtractionError("int8 needs a convolution or linear layer with both grids.")
        integers = grid.integers()
        steps = integers - grid.broadcast(integers)[1]
        if inputs.bits > 8 or inputs.axis is not None or grid.axis or (steps != steps.char()).any():
            raise ExtractionError("int8 needs bytes, with one scale in all or per output channel.")
        scale, zero = float(inputs.scale), int(inputs.zero_point) - inputs.qmin
        scales, shape = grid.scale.float().expand(len(steps)).contiguous(), self.example_shape
        if block.layer.kind == "linear":
            op, geometry = dnn.qlinear_pointwise, []
            packed = dnn.qlinear_prepack(steps.char(), shape)
        else:
            op, geometry = dnn.qconv_pointwise, _geometry(block, "stride padding dilation groups")
            packed = dnn.qconv_prepack(steps.char(), scales, scale, zero, *geometry, shape)
        weight = packed, scales, torch.zeros(len(steps), dtype=torch.int64), _copy(block.bias)
        arguments = scale, zero, *weight, *geometry, 1.0, 0, torch.float32, *_NO_ACTIVATION
        op, top = op.default, inputs.qmax - inputs.qmin
        return lambda x: op(_to_bytes(x, scale, zero, top), *arguments)


class CudaGraph(_Prepared):
    """Replays the recorded kernels for inputs of the example's shape, and copies the result out."""

    def __init__(self, block: Block, example: Tensor) -> None:
        super().__init__(block, example)
        block.weight.data = channels_last(block.weight.data)

    def suits(self, x: Tensor) -> bool:
        fits = x.is_cuda and x.shape == self.example_shape
        return fits and not (
            torch.is_autocast_enabled() or torch.cuda.is_current_stream_capturing()
        )

    @torch.inference_mode(False)
    def prepare(self, block: Block, x: Tensor) -> Callable[[Tensor], Tensor]:
        with torch.cuda.device(x.device), torch.no_grad():
            entry, graph, side = (
                channels_last(x).clone(),
                torch.cuda.CUDAGraph(),
                torch.cuda.Stream(),
            )
            weight, bias = _copy(block.weight), _copy(block.bias)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # cuDNN chooses its algorithm, which cannot be recorded.
                block.op(entry, weight, bias)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph, stream=side):
                result = block.op(entry, weight, bias)

        def replay(x: Tensor, kept_alive: Any = (weight, bias)) -> Tensor:
            entry.copy_(x)
            graph.replay()
            return result.clone()

        return replay


def _copy(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().clone()


def _geometry(block: Block, names: str) -> list[Any]:
    if isinstance(block.geometry["padding"], str):
        raise ExtractionError("oneDNN takes no padding by name.")
    return [block.geometry[name] for name in names.split()]


def _to_bytes(x: Tensor, scale: float, zero: int, top: int) -> Tensor:
    """One pass over the input. `int_repr()` would make a second."""
    quantized = torch.quantize_per_tensor(x, scale, zero, torch.quint8)
    integers = x.new_empty(0, dtype=torch.uint8)
    integers.set_(quantized.untyped_storage(), 0, x.shape, quantized.stride())
    return integers if top == 255 else integers.clamp_(max=top)
