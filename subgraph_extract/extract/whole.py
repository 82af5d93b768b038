"""A model or a region as one cut in which every layer is a block, to export or accelerate."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from ..ir import fake_quant
from ..ir.cut import Cut
from ..ir.grid import Grid
from ..ir.layers import Match
from ..ir.node import Depends, Node
from ..ir.program import Program
from ..ir.rewriter import Rewriter, as_tape
from .block import Block, folded
from .build import bare_block, can_fold
from .region import Region, cut_of


def program_of_region(region: Region, inputs: int) -> tuple[Program, Cut]:
    tape, cut = as_tape(_opened(cut_of(region, inputs)))
    return Program.of(tape, region), cut


def with_every_block(program: Program, cut: Cut, batchnorm: str) -> Cut:
    """Padding stays outside the blocks, and so does a batch norm that is not folded."""
    blocks: dict[Node, tuple[Match, str]] = {}
    skipped_norms = {}
    for match in program.matches.values():
        if any(source.depends for source in match.node.inputs if source is not match.node.args[0]):
            continue
        if match.norm and batchnorm == "folded" and can_fold(match):
            blocks[match.output()] = match, "folded"
            if (
                len(program.tape.readers(match.node)) == 1
                and len(match.chain) == 1
                and match.node not in cut.outputs
            ):
                continue
        elif match.norm and batchnorm == "omitted":
            skipped_norms[match.output()] = match.output("omitted")
        blocks[match.node] = Match(match.tape, match.name, match.node, [], []), "frozen"
    rewriter = Rewriter(cut)
    for node in cut.nodes:
        if node in blocks:
            match, mode = blocks[node]
            rewriter.replace(
                node, bare_block(match, mode), rewriter[match.node.args[0]], place=match.name
            )
        elif node in skipped_norms:
            rewriter.replace(node, Tensor.clone, rewriter[skipped_norms[node]])
        else:
            rewriter.copy(node)
    return rewriter.finish()


def computed_constants(cut: Cut) -> list[Node]:
    """The tensors that the cut works out anew at every run, although no input changes them."""
    written = {base for node in cut.nodes if node.depends for base in node.writes}
    used = [source for node in cut.nodes if node.depends for source in node.inputs] + cut.outputs
    fixed = (node for node in dict.fromkeys(used) if node.depends is Depends.NOTHING)
    return [n for n in fixed if n.op is not None and n.shape is not None and n.base not in written]


def _opened(cut: Cut) -> Cut:
    """With each block as a layer's call again, on a weight that shows its grid."""
    rewriter = Rewriter(cut)
    for node in cut.nodes:
        block = folded(node.op) if isinstance(node.op, Block) else None
        if block is None or block.pad is not None or block.batchnorm is not None:
            rewriter.copy(node)
            continue
        weight = rewriter.add_constant(block.weight.data, f"{block.layer.name}.weight")
        if (grid := block.grid) is not None:
            weight = _on_grid(rewriter, grid, weight)
        bias = (
            None
            if block.bias is None
            else rewriter.add_constant(block.bias.data, f"{block.layer.name}.bias")
        )
        x, kwargs = rewriter[node.args[0]], {"weight": weight, "bias": bias, **block.geometry}
        inputs = (x, weight) if bias is None else (x, weight, bias)
        fields = {
            "kind": block.layer.kind,
            "op": getattr(F, block.layer.kind),
            "call": block.layer.name,
        }
        rewriter.copy(
            node,
            name=f"{block.layer.name}/{block.layer.kind}/0",
            kwargs=kwargs,
            inputs=inputs,
            **fields,
        )
    return rewriter.finish()


def _on_grid(rewriter: Rewriter, grid: Grid, weight: Node) -> Node:
    shape = weight.value.shape
    sizes = [1 if grid.group_size else n for n in shape]
    if grid.axis is not None:
        sizes[grid.axis] = grid.group_size or 1
    parts = {"integers": grid.stored, "scale": grid.scale, "zero_point": grid.zero_point}
    nodes = [rewriter.add_constant(value, f"{weight.name}_{key}") for key, value in parts.items()]
    kwargs = {"scale": nodes[1], "zero_point": nodes[2], "qmin": grid.qmin, "qmax": grid.qmax}
    kwargs |= {"block_size": sizes, "dtype": weight.dtype}
    call = {"op": fake_quant.dequantize_blocks, "args": (nodes[0],), "kwargs": kwargs}
    return rewriter.add(
        weight,
        kind="dequantize_blocks",
        name=f"{weight.name}/dequantize/0",
        inputs=tuple(nodes),
        **call,
    )
