"""Rewrites a cut for speed in torch alone.

Constants are computed once, each block gets its fastest kernel, and images stay in channels-last
layout. Between integer kernels activations stay bytes, so a quantizer there is no step of its own.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..extract.block import Block
from ..extract.whole import computed_constants
from ..ir import fake_quant, ops
from ..ir.cut import Cut
from ..ir.find_quantizer import site_at
from ..ir.grid import Grid
from ..ir.interpreter import evaluate
from ..ir.node import Depends, Node
from ..ir.rewriter import Rewriter
from ..support.inputs import Spec
from ..support.memory import ignoring
from . import integers
from .choose import fastest_kernel, saturates
from .integers import ByteGrid
from .layers import KERNELS, channels_last
from .reference import SATURATION

_ON_BYTES = {"max_pool2d"}


def frozen(cut: Cut) -> Cut:
    """With each constant computed once, and on the device that reads it."""
    rewriter, constants = Rewriter(cut.inputs), set(computed_constants(cut))
    strays = _stray_parameters(cut)
    for node in cut.nodes:
        if node in constants:
            rewriter.freeze(node, evaluate(node))
        elif node in strays:
            rewriter.freeze(node, node.value.to(strays[node]))
        else:
            rewriter.copy(node)
    held = {node.base for node in cut.nodes if node in constants or node.op is None}
    for output in cut.outputs:
        if output.base in held:  # The caller may write to it.
            rewriter.replace(output, Tensor.clone, rewriter[output])
    return rewriter.cut(cut)


def _stray_parameters(cut: Cut) -> dict[Node, torch.device]:
    """PT2E's scales may stay on the CPU. A copy at each call could not be captured."""
    return {
        source: node.device
        for node in cut.nodes
        if node.op in (fake_quant.quantize, fake_quant.dequantize) and node.device
        for source in node.inputs[1:]
        if source.op is None and isinstance(source.value, Tensor)
    }


def with_kernels(cut: Cut, choices: dict[Any, str], note: Callable[[str], None]) -> Cut:
    """`choices` keeps the winner for each kind of block."""
    fusion = _Fusion(cut, choices)
    result = fusion.run()
    if names := fusion.saturating:
        note(f"{len(names)} layers, such as {names[0]!r}, run in float: {SATURATION}")
    return result


class _Fusion:
    def __init__(self, cut: Cut, choices: dict[Any, str]) -> None:
        self.cut, self.choices, self.saturating = cut, choices, list[str]()
        self.rewriter = Rewriter(cut.inputs)
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for node in cut.nodes:
            for source in node.inputs:
                self.users[source].append(node)
        self.quantizers: dict[Node, tuple[Node, Grid]] = {}
        """By its result: a quantizer's input, and its grid."""
        for node in cut.nodes:
            is_activation = node.depends is Depends.DATA and node.dtype == torch.float32
            site = site_at(node) if is_activation else None
            if site and site.source and (grid := site.grid()):
                self.quantizers[node] = site.source, grid
        self.bytes: dict[Node, tuple[Node, ByteGrid]] = {}
        """For old nodes whose values are on a grid: a new node that has them as bytes."""
        self.pending: dict[Node, tuple[Any, tuple[Node, ...], str]] = {}
        """For results of integer work: how to make it give bytes, and its inputs and place."""
        self.written = {base for node in cut.nodes for base in node.writes}

    def run(self) -> Cut:
        for node in self.cut.nodes:
            if isinstance(node.op, Block):
                self._block(node, node.op)
            elif node in self.quantizers:
                self._quantizer(node, *self.quantizers[node])
            else:
                self._other(node)
        return self.rewriter.cut(self.cut)

    def _block(self, node: Node, block: Block) -> None:
        source, new = node.args[0], self.rewriter
        is_bare = block.batchnorm is None and block.affine is None and block.pad is None
        if is_bare and source in self.bytes and self._runs_in_integers(block, source):
            x, grid = self.bytes[source]
            make = functools.partial(integers.IntegerLayer, block, source.shape, grid)
            self.pending[node] = make, (x,), node.call
            new.replace(node, make(), x, place=node.call)
        elif source.shape is None:
            new.copy(node)
        else:
            example = channels_last(
                Spec(source.shape, block.weight.dtype).sample(block.weight.device)
            )
            key = block.layer.kind, block.layer.weight_shape, repr(block.geometry), source.shape
            if key not in self.choices:
                self.choices[key] = fastest_kernel(block, example)
            new.replace(
                node, KERNELS[self.choices[key]](block, example), new[source], place=node.call
            )

    def _runs_in_integers(self, block: Block, source: Node) -> bool:
        with ignoring(ExtractionError, RuntimeError, AttributeError):  # oneDNN has no such kernel.
            layer = integers.IntegerLayer(block, source.shape, self.bytes[source][1])
            if not saturates(layer, block):
                return True
            self.saturating.append(block.layer.name)
        return False

    def _quantizer(self, node: Node, source: Node, grid: Grid) -> None:
        """Where it cannot give bytes, it at least does not work out its range at each call."""
        if byte_grid := ByteGrid.of(grid):
            self._to_bytes(node, source, byte_grid)
        else:
            self.rewriter.replace(node, _rounding(grid), self.rewriter[source])

    def _to_bytes(self, node: Node, source: Node, grid: ByteGrid) -> None:
        """A ReLU before it does nothing if its grid has no negative values."""
        new, start = self.rewriter, source
        while self._is_private(start) and (
            ops.is_identity(start) or (start.kind == "relu" and not grid.zero)
        ):
            start = start.args[0]
        if start in self.pending and self._is_private(start):
            make, inputs, place = self.pending[start]
            made = new.replace(node, make(grid), *inputs, place=f"{place}_to_bytes")
        else:
            start = start if self._is_private(start) else source
            made = new.replace(node, grid.to_bytes, new[start])
        self._as_bytes(node, made, grid)

    def _other(self, node: Node) -> None:
        new, sources = self.rewriter, [self.bytes.get(x) for x in node.args if isinstance(x, Node)]
        copy = new.copy(node)
        reshapes = node.kind == "view" and node.args[1:] and type(node.args[1]) is not torch.dtype
        if reshapes and node.base not in self.written:
            copy.op = Tensor.reshape  # The layout may not be the source's.
        if node.op is None or not sources or sources[0] is None or node.shape is None:
            return
        x, grid = sources[0]
        if node.kind == "add" and len(sources) == 2 and sources[1] and not node.kwargs:
            if node.args[0].shape == node.args[1].shape == node.shape:
                make = functools.partial(integers.IntegerAdd, grid, sources[1][1])
                self.pending[node] = make, (x, sources[1][0]), f"add_{node.index}"
        elif ops.is_identity(node) and not node.writes:
            self.bytes[node] = x, grid
        elif node.kind in _ON_BYTES and len(node.inputs) == 1:
            pool = functools.partial(grid.pooled, node.op)
            made = new.copy(node, op=pool, args=(x, *node.args[1:]))
            self._as_bytes(node, made, grid)

    def _as_bytes(self, node: Node, made: Node, grid: ByteGrid) -> None:
        """The floats are made from the bytes, for whoever still wants them."""
        self.bytes[node] = made, grid
        self.rewriter.replace(node, grid.to_floats, made)

    def _is_private(self, node: Node) -> bool:
        readers = [user for user in self.users[node] if user.depends is Depends.DATA]
        return len(readers) == 1 and node.op is not None and node not in self.cut.outputs


def _rounding(grid: Grid) -> Callable[[Tensor], Tensor]:
    """With one scale, torch does it in one kernel that needs no tensor but its input."""
    if grid.axis is not None or grid.scale < 0 or not grid.qmin <= grid.zero_point <= grid.qmax:
        return grid.snap
    numbers = float(grid.scale), int(grid.zero_point), grid.qmin, grid.qmax
    return lambda x: torch.fake_quantize_per_tensor_affine(x, *numbers)
