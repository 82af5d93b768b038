"""Ways to run a folded block. All of the library's calls into oneDNN are in this file."""

from __future__ import annotations

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..graph import ops
from ..modules.block import Block

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=_CHANNELS_LAST.get(x.dim(), torch.contiguous_format))


class Kernel(nn.Module):
    """Runs the layer its own way when it can, and as the block does on any other input.

    What it derives from the weight is a cache, which copying, moving and loading discard.
    """

    def __init__(self, block: Block, example: Tensor) -> None:
        super().__init__()
        self.block, self.example_shape = block, tuple(block._prepare(example).shape)
        self._cache: Any = None

    def forward(self, x: Tensor) -> Tensor:
        block = self._modules["block"]
        assert isinstance(block, Block)
        if not self.suits(block, x):
            return block(x)
        return block._finish(self.run(block, block._prepare(x)))

    def suits(self, block: Block, x: Tensor) -> bool:
        return x.dim() == len(self.example_shape)

    def run(self, block: Block, x: Tensor) -> Tensor:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": None}

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._cache = None
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._cache = None
        super()._load_from_state_dict(*args, **kwargs)


class ChannelsLast(Kernel):
    def __init__(self, block: Block, example: Tensor) -> None:
        super().__init__(block, example)
        block.weight.data = block.weight.data.to(memory_format=_CHANNELS_LAST[block.weight.dim()])

    def run(self, block: Block, x: Tensor) -> Tensor:
        return block._call(x, block.weight, block.bias)


class Pointwise(Kernel):
    """A 1 x 1 convolution as one matrix product, on whichever layout the input has."""

    def __init__(self, block: Block, example: Tensor) -> None:
        super().__init__(block, example)
        plain = block.layer.kind in ops.CONVOLUTIONS and block.geometry["groups"] == 1
        if not plain or block.weight[0, 0].numel() > 1 or any(block.geometry["padding"]):
            raise NotImplementedError("it is not a 1 x 1 convolution")
        self.strides = (..., *(slice(None, None, step) for step in block.geometry["stride"]))

    def run(self, block: Block, x: Tensor) -> Tensor:
        pixels = x[self.strides].movedim(1, -1)
        return F.linear(pixels.flatten(0, -2), block.weight.flatten(1), block.bias).unflatten(0, pixels.shape[:-1]).movedim(-1, 1)


class _OneDnn(Kernel):
    def suits(self, block: Block, x: Tensor) -> bool:
        plain = x.is_cpu and not x.requires_grad and not block.weight.requires_grad
        plain = plain and x.dtype == block.weight.dtype and x.numel() > 0
        return plain and super().suits(block, x) and not torch.compiler.is_compiling()

    @staticmethod
    def geometry(block: Block, *names: str) -> list[Any]:
        if isinstance(block.geometry["padding"], str):
            raise NotImplementedError("oneDNN takes no padding by name")
        return [block.geometry[name] for name in names]


class Prepacked(_OneDnn):
    """oneDNN, with the weight reordered once instead of on every call."""

    def run(self, block: Block, x: Tensor) -> Tensor:
        if self._cache is None:
            self._cache = self._pack(block)
        op, arguments = self._cache
        return op(channels_last(x) if block.geometry else x, *arguments)

    def _pack(self, block: Block) -> tuple[Any, tuple[Any, ...]]:
        dnn, weight, shape = torch.ops.mkldnn, block.weight.data, self.example_shape
        if block.layer.kind == "linear":
            op, geometry = dnn._linear_pointwise, []
            packed = dnn._reorder_linear_weight(weight, max(1, torch.Size(shape[:-1]).numel()))
        elif block.layer.kind in ops.TRANSPOSED:
            op = dnn._convolution_transpose_pointwise
            geometry = self.geometry(block, "padding", "output_padding", "stride", "dilation", "groups")
            packed = dnn._reorder_convolution_transpose_weight(weight, *geometry, shape)
        else:
            op = dnn._convolution_pointwise
            geometry = self.geometry(block, "padding", "stride", "dilation", "groups")
            packed = dnn._reorder_convolution_weight(weight, *geometry, shape)
        return op.default, (packed, block.bias, *geometry, "none", [], "")


class Int8(_OneDnn):
    """Puts the input on its grid, and multiplies integers. The result is float32."""

    def __init__(self, block: Block, example: Tensor) -> None:
        super().__init__(block, example)
        grid, inputs = block.grid, block.layer.input_grid
        if grid is None or inputs is None or block.layer.kind in ops.TRANSPOSED:
            raise NotImplementedError("it needs a convolution or linear layer with both grids")
        if inputs.bits > 8 or block.weight.dtype != torch.float32:
            raise NotImplementedError("it needs float32, and an input of at most 8 bits")

    def run(self, block: Block, x: Tensor) -> Tensor:
        if self._cache is None:
            self._cache = self._pack(block)
        op, quantize, arguments = self._cache
        return op(quantize(x), *arguments)

    def _pack(self, block: Block) -> tuple[Any, Any, tuple[Any, ...]]:
        grid, inputs, dnn = block.grid, block.layer.input_grid, torch.ops.onednn
        assert grid is not None and inputs is not None
        if inputs.axis is not None:
            raise NotImplementedError("the input has a scale for each channel")
        integers = grid.integers()
        steps = integers - grid.broadcast(integers)[1]
        if grid.axis or steps.min() < -128 or steps.max() > 127:
            raise NotImplementedError("the weight does not fit signed bytes")
        scale, zero = float(inputs.scale), int(inputs.zero_point) - inputs.qmin
        scales = grid.scale.float().expand(len(steps)).contiguous()
        if block.layer.kind == "linear":
            op, geometry = dnn.qlinear_pointwise, []
            packed = dnn.qlinear_prepack(steps.to(torch.int8), self.example_shape)
        else:
            op, geometry = dnn.qconv_pointwise, self.geometry(block, "stride", "padding", "dilation", "groups")
            packed = dnn.qconv_prepack(steps.to(torch.int8), scales, scale, zero, *geometry, self.example_shape)
        top = inputs.qmax - inputs.qmin

        def quantize(x: Tensor) -> Tensor:
            integers = torch.quantize_per_tensor(x, scale, zero, torch.quint8)
            integers = x.new_empty(0, dtype=torch.uint8).set_(integers.untyped_storage(), 0, x.shape, integers.stride())
            return integers if top == 255 else integers.clamp_(max=top)

        weight = packed, scales, torch.zeros(len(steps), dtype=torch.int64), block.bias
        return op.default, quantize, (scale, zero, *weight, *geometry, 1.0, 0, torch.float32, "none", [], "")


class CudaGraph(Kernel):
    """Replays the recorded kernels for inputs of the example's shape, and copies the result out."""

    def suits(self, block: Block, x: Tensor) -> bool:
        plain = x.is_cuda and not x.requires_grad and not block.weight.requires_grad
        plain = plain and x.dtype == block.weight.dtype and x.device == block.weight.device
        return plain and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cuda")

    def run(self, block: Block, x: Tensor) -> Tensor:
        if x.shape != self.example_shape or torch.cuda.is_current_stream_capturing():
            return block._call(x, block.weight, block.bias)
        if self._cache is None:
            self._cache = self._record(block, x)
        graph, entry, result = self._cache
        entry.copy_(x)
        graph.replay()
        return result.clone()

    @torch.inference_mode(False)
    def _record(self, block: Block, x: Tensor) -> tuple[Any, Tensor, Tensor]:
        with torch.cuda.device(x.device), torch.no_grad():
            entry, graph, side = channels_last(x).clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
            weight = block.weight.data = channels_last(block.weight.data)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # cuDNN chooses its algorithm, which cannot be recorded.
                block._call(entry, weight, block.bias)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph, stream=side):
                result = block._call(entry, weight, block.bias)
        return graph, entry, result
