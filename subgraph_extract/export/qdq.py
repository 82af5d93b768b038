"""Rewrites blocks and regions so that exporting them gives ONNX's own quantization operators.

The rewritten modules are for the exporter alone: run eagerly, they return zeros.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..graph.node import Depends, Node
from ..modules.block import Block, folded_gain, unfolded_grid
from ..modules.region import Region, cut_of
from ..quantizers.find import constant_grid, site_at
from ..quantizers.grid import Grid

BITS = "subgraph_extract.bits"


def with_onnx_quantizers(module: nn.Module) -> nn.Module:
    """Uses up `module`, so pass a copy."""
    if unaccelerated := getattr(module, "unaccelerated", None):
        module = unaccelerated()
    if isinstance(module, Region):
        return _region(module)
    if isinstance(module, Block):
        return _block(module)
    for name, child in module.named_children():
        setattr(module, name, with_onnx_quantizers(child))
    return module.eval()


class _Linear(nn.Module):
    """The scale and zero point that both of ONNX's operators take."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, grid: Grid, dtype: torch.dtype) -> None:
        super().__init__()
        self.attributes: Any = {} if grid.axis is None else {"axis": grid.axis}
        self.register_buffer("scale", grid.scale.float())
        self.register_buffer("zero_point", grid.zero_point.to(dtype))

    def call(self, name: str, x: Tensor, dtype: torch.dtype, bits: int = 8) -> Tensor:
        inputs, notes = (x, self.scale, self.zero_point), {BITS: str(bits)}
        return torch.onnx.ops.symbolic(
            name, inputs, self.attributes, dtype=dtype, shape=x.shape, metadata_props=notes
        )


class _Weight(_Linear):
    integers: Tensor
    gain: Tensor | None

    def __init__(self, grid: Grid, dtype: torch.dtype, gain: Tensor | None = None) -> None:
        storage, self.bits = _storage(grid)
        super().__init__(grid, storage)
        self.dtype = dtype
        self.register_buffer("integers", grid.integers().to(storage))
        self.register_buffer("gain", None if gain is None else gain.float())

    def forward(self) -> Tensor:
        weight = self.call("DequantizeLinear", self.integers, torch.float32, self.bits)
        return (weight if self.gain is None else weight * self.gain).to(self.dtype)


class _Activation(_Linear):
    low: Tensor | None
    high: Tensor | None

    def __init__(self, grid: Grid, rank: int) -> None:
        storage, _ = _storage(grid)
        super().__init__(grid, storage)
        # QuantizeLinear saturates at the ends of its type only.
        narrow = grid.qmax - grid.qmin < torch.iinfo(storage).max - torch.iinfo(storage).min
        scale, zero = grid.broadcast(grid.scale.new_empty([0] * rank))
        self.register_buffer("low", (grid.qmin - zero) * scale if narrow else None)
        self.register_buffer("high", (grid.qmax - zero) * scale if narrow else None)

    def forward(self, x: Tensor) -> Tensor:
        clipped = x.float() if self.low is None else x.float().clamp(self.low, self.high)
        integers = self.call("QuantizeLinear", clipped, self.zero_point.dtype)
        return self.call("DequantizeLinear", integers, torch.float32).to(x.dtype)


class _QuantizedBlock(nn.Module):
    def __init__(self, block: Block, weight: _Weight) -> None:
        super().__init__()
        self.block, self.weight = block, weight

    def forward(self, x: Tensor) -> Tensor:
        block = self.block
        call = _gemm if block.layer.kind == "linear" else block.op
        return block.after_layer(call(block.before_layer(x), self.weight(), block.bias))


def _gemm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As MatMul, onnxruntime would fuse it into a kernel that quantizes the input too."""
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    if x.dim() == 2:
        return nn.functional.linear(x, weight, bias)
    return nn.functional.linear(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


def _block(block: Block) -> nn.Module:
    block.pad = block.pad and with_onnx_quantizers(block.pad)
    grid, gain = block.grid, None
    if (
        grid is None and block.folded_gain is not None
    ):  # One scale per channel cannot hold the gain.
        grid, gain = (
            unfolded_grid(block),
            folded_gain(block),
        )
    return _QuantizedBlock(block, _Weight(grid, block.weight.dtype, gain)) if grid else block


def _region(region: Region) -> Region:
    cut = cut_of(region)
    changes: dict[Node, tuple[nn.Module, tuple[Node, ...]]] = {}
    for node in cut.nodes:
        if node.kind == "guard" and node.depends is Depends.DATA:
            raise ExtractionError(
                f"{node.name!r} checks a branch on a tensor's value, which the file could not. "
                "Export a region inside one branch."
            )
        if isinstance(node.op, Block):
            node.op = _block(node.op)
        elif node.depends is Depends.DATA and (site := site_at(node)) and (grid := site.grid()):
            if source := site.source:
                changes[node] = _Activation(grid, len(node.shape or ())), (source,)
        elif node.depends is Depends.DATA:
            for source in node.inputs:
                if not source.depends and source.shape and (grid := constant_grid(source)):
                    changes[source] = _Weight(grid, source.dtype or torch.float32), ()
            if node.kind == "linear" and node.kwargs["weight"] in changes:
                node.op = _gemm
    for node, (module, inputs) in changes.items():
        node.kind, node.op, node.call = "module", module, f"quantizer_{node.index}"
        node.args, node.kwargs, node.inputs, node.names_device = inputs, {}, inputs, False
    return Region(cut)


def _storage(grid: Grid) -> tuple[torch.dtype, int]:
    """The type in which torch exports the integers, and the bits that they need of it."""
    low, high = (
        min(grid.qmin, int(grid.zero_point.min())),
        max(grid.qmax, int(grid.zero_point.max())),
    )
    for bits, signed, unsigned in (
        (4, torch.int8, torch.uint8),
        (8, torch.int8, torch.uint8),
        (16, torch.int16, torch.uint16),
    ):
        if low >= 0 and high < 2**bits:
            return unsigned, bits
        if -(2 ** (bits - 1)) <= low and high < 2 ** (bits - 1):
            return signed, bits
    return torch.int32, 32
