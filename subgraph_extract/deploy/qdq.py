"""Rewrites blocks and regions so that exporting them gives ONNX's own quantization operators.

The rewritten modules are for the exporter alone: run eagerly, they return zeros.
"""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..extract.block import Block, Snap, folded
from ..extract.region import Region
from ..extract.whole import computed_constants, program_of_region, with_every_block
from ..ir.cut import Cut
from ..ir.fake_quant import token_scales
from ..ir.find_quantizer import constant_grid, site_at
from ..ir.fusion import INT8
from ..ir.grid import Grid, is_same, is_signed_symmetric, on_device
from ..ir.interpreter import evaluate
from ..ir.node import Depends, Node
from ..ir.rewriter import Rewriter
from ..support.models import clone
from ..support.trees import map_leaves
from .recurrent import is_plain_recurrence, recur
from .resampling import resample, resamples
from .reshaping import for_any_size
from .size_checks import check_sizes, fixes_a_size
from .subject import Subject
from .weights import Stored, block_weight, centred, storage, stored_weight, without_zero_point

BITS = "subgraph_extract.bits"
LAYER = "subgraph_extract.layer"
LAYER_SCOPE = "numbered_layer_"
_ALWAYS_WIDENED = frozenset({torch.bfloat16, torch.float64})
"""The runtimes have few kernels for these, so the file computes in float32."""
_ACTIVATION_TYPES = {8: (torch.uint8, torch.int8), 16: (torch.uint16, torch.int16)}
"""By bits, and then by whether they are signed."""


@dataclass
class Converter:
    least_bits: int | None
    """Of the weights' integer type. With `None` they are stored as floats."""
    signed: bool = True
    """Whether symmetric activations keep their sign. All others are unsigned, which runs best."""
    narrow_only_in_groups: bool = False
    """Whether other weights take 8 bits, for which the runtimes have kernels."""
    centred: bool = False
    """Whether integers are shifted to a zero point of 0, where they then fit a signed type."""
    widened: frozenset[torch.dtype] = _ALWAYS_WIDENED
    needs_opset_21: bool = False
    has_signed_activations: bool = False
    layers: list[str] = field(default_factory=list)
    """The name of each converted layer, by the number in its module's name."""

    def block(self, block: Block) -> _Layer:
        """It shares the block's tensors, unless their type has to change."""
        block = copy.deepcopy(block).cpu() if not block.weight.is_cpu else block
        stored = (
            None if self.least_bits is None else block_weight(block, self._bits(block.layer.grid))
        )
        if block.weight.dtype in self.widened:
            block = copy.deepcopy(block).float()
        self.layers.append(block.layer.name)
        weight = stored and self._weight(stored, block.weight.dtype)
        return _Layer(block, weight, len(self.layers) - 1)

    def activation(self, grid: Grid, rank: int) -> nn.Module:
        grid = centred(grid) if self.centred else grid
        signed = self.signed and (is_signed_symmetric(grid) or (self.centred and grid.qmax < 128))
        module = _Activation(on_device(grid, torch.device("cpu")), rank, signed)
        self.needs_opset_21 |= module.zero_point.dtype.itemsize > 1
        self.has_signed_activations |= module.zero_point.dtype.is_signed
        return module

    def region(self, cut: Cut) -> Region:
        _refuse_branches(cut)
        rewriter, constants = Rewriter(cut.inputs), set(computed_constants(cut))
        sites = {n: site for n in cut.nodes if n.depends is Depends.DATA and (site := site_at(n))}
        grids = {
            node: grid for node, site in sites.items() if site.source and (grid := site.grid())
        }
        tokens: dict[Node, tuple[Node, Node]] = {}
        for node in cut.nodes:
            place = f"node_{node.index}"
            if node.kind == "token_quantize" and node in sites:
                tokens[node] = self._tokens(rewriter, node, place)
            elif isinstance(node.op, Block) and node.args[0] in tokens and not node.op.op.kernel:
                rewriter.replace(node, self.block(node.op), *tokens[node.args[0]], place=place)
            elif isinstance(node.op, Block):
                rewriter.replace(node, self.block(node.op), rewriter[node.args[0]], place=place)
            elif node in grids and (source := sites[node].source):
                if source in grids and is_same(grids[source], grids[node]):
                    rewriter[node] = rewriter[source]
                    continue
                module = self.activation(grids[node], len(node.shape or ()))
                rewriter.replace(node, module, rewriter[source], place=place)
            elif (
                node in constants
                and self.least_bits
                and (grid := constant_grid(node))
                and node.shape
                and len(node.shape) > 1
            ):
                stored = stored_weight(on_device(grid, torch.device("cpu")), None, self._bits(grid))
                rewriter.replace(node, self._weight(stored, self.narrowed(node.dtype)), place=place)
            elif is_plain_recurrence(node):
                rewriter.copy(node, op=functools.partial(recur, node.kind), names_device=False)
            elif resamples(node) and node.depends is Depends.DATA:
                rewriter.copy(node, op=functools.partial(resample, node.kind, node.op))
            elif node.kind == "guard" and not fixes_a_size(node):
                continue
            elif node in constants or node.op is None:
                rewriter.freeze(node, self.narrowed(evaluate(node)))
            else:
                self._narrow_types(rewriter.copy(node))
        if cut.guards:
            check_sizes(rewriter, cut)
        result = rewriter.cut(cut)
        for node in result.inputs:
            node.dtype = self.narrowed(node.dtype)
        return Region(result).cpu()

    def _tokens(self, rewriter: Rewriter, node: Node, place: str) -> tuple[Node, Node]:
        """A dynamic quantizer's integers and scales. A linear layer multiplies by them in turn."""
        x, grid = rewriter[node.args[0]], INT8.blank_grid(None)
        scales = rewriter.replace(node, token_scales, x)
        module = self.activation(grid, len(node.shape or ()))
        integers = rewriter.replace(
            node, module, rewriter.replace(node, torch.div, x, scales), place=place
        )
        rewriter.replace(node, torch.mul, integers, scales)
        return integers, scales

    def narrowed(self, value: Any) -> Any:
        """A tensor or a type as the file has it."""
        if isinstance(value, Tensor):
            return value.to("cpu", self.narrowed(value.dtype))
        return torch.float32 if isinstance(value, torch.dtype) and value in self.widened else value

    def _narrow_types(self, node: Node) -> None:
        node.args, node.kwargs = map_leaves((node.args, node.kwargs), self.narrowed)
        if node.kind in ("double", "bfloat16", "half") and node.dtype in self.widened:
            node.op = Tensor.float

    def _bits(self, grid: Grid | None) -> int:
        is_grouped = grid is not None and grid.group_size is not None
        return 8 if self.narrow_only_in_groups and not is_grouped else self.least_bits or 8

    def _weight(self, stored: Stored, dtype: torch.dtype) -> _Weight:
        stored = stored._replace(grid=centred(stored.grid)) if self.centred else stored
        weight = _Weight(stored, dtype, self._bits(stored.grid))
        self.needs_opset_21 |= weight.bits not in (8, 32) or stored.grid.group_size is not None
        return weight


class _Linear(nn.Module):
    """The scale and zero point that both of ONNX's operators take."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, grid: Grid, dtype: torch.dtype, shift: int = 0) -> None:
        super().__init__()
        self.attributes: Any = {} if grid.axis is None else {"axis": grid.axis}
        self.attributes |= {} if grid.group_size is None else {"block_size": grid.group_size}
        self.register_buffer("scale", grid.scale.float().contiguous())
        self.register_buffer("zero_point", (grid.zero_point + shift).to(dtype).contiguous())

    def call(self, name: str, x: Tensor, dtype: torch.dtype, notes: Any = None) -> Tensor:
        inputs = x, self.scale, self.zero_point
        return torch.onnx.ops.symbolic(
            name, inputs, self.attributes, dtype=dtype, shape=x.shape, metadata_props=notes
        )


class _Weight(_Linear):
    integers: Tensor
    gain: Tensor | None

    def __init__(self, stored: Stored, dtype: torch.dtype, least_bits: int) -> None:
        grid, gain = stored
        integer_type, self.bits = storage(grid, least_bits)
        if self.bits == 32:  # ONNX allows no zero point there.
            grid = without_zero_point(grid)
        super().__init__(grid, integer_type)
        self.dtype, self.groups = dtype, None
        self.register_buffer("integers", grid.integers().to(integer_type).contiguous())
        if gain is not None and grid.axis is not None and grid.group_size is not None:
            grouped = gain.expand(self.integers.shape).unflatten(grid.axis, (-1, grid.group_size))
            if (grouped == (first := grouped.narrow(grid.axis + 1, 0, 1))).all():
                gain, self.groups = first.contiguous(), grouped.shape
        self.register_buffer("gain", gain)

    def forward(self) -> Tensor:
        weight = self.call("DequantizeLinear", self.integers, torch.float32, {BITS: str(self.bits)})
        if self.gain is not None:
            weight = (weight.reshape(self.groups or weight.shape) * self.gain).reshape(weight.shape)
        return weight.to(self.dtype)


class _Activation(_Linear):
    low: Tensor | None
    high: Tensor | None

    def __init__(self, grid: Grid, rank: int, signed: bool) -> None:
        (dtype, bits), shift = storage(grid, 8), 0
        if bits in _ACTIVATION_TYPES and dtype.is_signed != signed:
            half = 2 ** (bits - 1)
            shift = half if dtype.is_signed else -half * (grid.qmax >= half)
            dtype = _ACTIVATION_TYPES[bits][signed]
        super().__init__(grid, dtype, shift)
        # QuantizeLinear saturates at the ends of its type only.
        narrow = grid.qmax - grid.qmin < 2**bits - 1
        scale, zero = grid.broadcast(grid.scale.new_empty([0] * rank))
        self.register_buffer("low", (grid.qmin - zero) * scale if narrow else None)
        self.register_buffer("high", (grid.qmax - zero) * scale if narrow else None)

    def forward(self, x: Tensor) -> Tensor:
        clipped = x.float() if self.low is None else x.float().clamp(self.low, self.high)
        integers = self.call("QuantizeLinear", clipped, self.zero_point.dtype)
        return self.call("DequantizeLinear", integers, torch.float32).to(x.dtype)


class _Layer(nn.Module):
    """Its call is made in a child that has its number for a name, which the exporter notes."""

    def __init__(self, block: Block, weight: _Weight | None, number: int) -> None:
        super().__init__()
        self.scope, self.bias = f"{LAYER_SCOPE}{number}", block.bias
        self.weight: Any = block.weight if weight is None else weight
        self.pad = block.pad or nn.Identity()
        self.steps = nn.Sequential(*filter(None, [block.affine, block.batchnorm]))
        is_gemm = block.layer.kind == "linear" and weight is not None
        self.add_module(self.scope, _Call(_gemm if is_gemm else block.op))

    def forward(self, x: Tensor, scales: Tensor | None = None) -> Tensor:
        weight = self.weight() if isinstance(self.weight, _Weight) else self.weight
        call = getattr(self, self.scope)
        if scales is None:
            return self.steps(call(self.pad(x), weight, self.bias))
        rows = call(x.reshape(-1, x.shape[-1]), weight, None) * scales.reshape(-1, 1)
        rows = rows if self.bias is None else rows + self.bias
        return self.steps(rows.view(*x.shape[:-1], len(weight)))


class _Call(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.function(x, weight, bias)


def _gemm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As MatMul, onnxruntime would fuse it into a kernel that quantizes the input too."""
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    if x.dim() == 2:
        return nn.functional.linear(x, weight, bias)
    rows = nn.functional.linear(x.reshape(-1, x.shape[-1]), weight, bias)
    return rows.view(*x.shape[:-1], len(weight))


def _refuse_branches(cut: Cut) -> None:
    for node in cut.guards:
        if node.depends is Depends.DATA:
            raise ExtractionError(
                f"The code of {node.call or 'the model'!r} branches on the value of "
                f"{node.args[0].name!r}, which a file could not follow. Export a region that ends "
                "before it, or lies inside one branch."
            )


def converted(subject: Subject, converter: Converter, batchnorm: str | None) -> nn.Module:
    if _needs_float32(subject) or (converter.narrow_only_in_groups and _has_groups(subject)):
        converter.widened |= {torch.float16}
    if subject.cut is not None:
        return for_any_size(converter.region(subject.cut), checks_splits=True)
    module = _converted(clone(subject.module).cpu(), converter, batchnorm)
    return for_any_size(module, checks_splits=False)


def _has_groups(subject: Subject) -> bool:
    blocks = (x.op for x in (subject.cut.nodes if subject.cut else ()) if isinstance(x.op, Block))
    return any(block.layer.grid and block.layer.grid.group_size for block in blocks)


def _needs_float32(subject: Subject) -> bool:
    """The runtimes fuse no quantizer across a cast, and ONNX's norms mix no types."""
    if subject.cut is None:
        kinds = {x.dtype for x in subject.module.state_dict().values()}
        return {torch.float16, torch.float32} <= kinds
    norms = (node for node in subject.cut.nodes if node.kind.endswith("_norm"))
    is_mixed = any(len({x.dtype for x in node.inputs if x.dtype}) > 1 for node in norms)
    return is_mixed or subject.cut.rounds()


def _converted(module: nn.Module, converter: Converter, batchnorm: str | None) -> nn.Module:
    """Blocks and regions, alone or inside a module of the user's. It uses `module` up."""
    if isinstance(module, Snap):
        return converter.activation(module.grid, 0)
    if isinstance(module, Region):
        program, cut = program_of_region(module, len(module.input_names))
        return converter.region(with_every_block(program, cut, batchnorm or "frozen"))
    if isinstance(module, Block):
        if batchnorm == "omitted":
            module.batchnorm = None
        return converter.block(folded(module) if batchnorm == "folded" else module)
    for name, child in module.named_children():
        setattr(module, name, _converted(child, converter, batchnorm))
    return module
