"""A model or a region as one cut in which every layer is a block, to export or accelerate."""

from typing import Any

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
from .build import bare_block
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
        if match.norm and batchnorm == "folded" and match.can_fold:
            blocks[match.output()] = match, "folded"
            is_alone = len(program.tape.readers(match.node)) == 1 and match.node not in cut.outputs
            if is_alone and len(match.chain) == 1:
                continue
        elif match.norm and batchnorm == "omitted":
            skipped_norms[match.output()] = match.output("omitted")
        blocks[match.node] = Match(match.tape, match.name, match.node, [], []), "frozen"
    rewriter = Rewriter(cut.inputs)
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
    return rewriter.cut(cut)


def computed_constants(cut: Cut) -> list[Node]:
    """The tensors that the cut works out anew at every run, although no input changes them."""
    written = {base for node in cut.nodes if node.depends for base in node.writes}
    used = [source for node in cut.nodes if node.depends for source in node.inputs] + cut.outputs
    fixed = (node for node in dict.fromkeys(used) if node.depends is Depends.NOTHING)
    return [n for n in fixed if n.op is not None and n.shape is not None and n.base not in written]


def _opened(cut: Cut) -> Cut:
    """With each block as a layer's call again, on a weight that shows its grid."""
    rewriter = Rewriter(cut.inputs)
    for node in cut.nodes:
        block = folded(node.op) if isinstance(node.op, Block) else None
        if block is None or block.pad is not None or block.batchnorm is not None:
            rewriter.copy(node)
            continue
        name, kind = block.layer.name, block.layer.kind
        weight = rewriter.add_constant(node, f"{name}.weight", block.weight.data)
        if (grid := block.grid) is not None:
            weight = _on_grid(rewriter, node, grid, weight)
        kwargs = {"weight": weight, "bias": None, **block.geometry}
        if block.bias is not None:
            kwargs["bias"] = rewriter.add_constant(node, f"{name}.bias", block.bias.data)
        call = {"kind": kind, "op": getattr(F, kind), "kwargs": kwargs, "call": name}
        rewriter.copy(node, {}, name=f"{name}/{kind}/0", **call)
    return rewriter.cut(cut)


def _on_grid(rewriter: Rewriter, at: Node, grid: Grid, weight: Node) -> Node:
    sizes = [1 if grid.group_size else n for n in weight.value.shape]
    if grid.axis is not None:
        sizes[grid.axis] = grid.group_size or 1
    parts: Any = {"integers": grid.stored, "scale": grid.scale, "zero_point": grid.zero_point}
    given: Any = {k: rewriter.add_constant(at, f"{weight.name}_{k}", x) for k, x in parts.items()}
    given |= {"qmin": grid.qmin, "qmax": grid.qmax, "block_size": sizes, "dtype": weight.dtype}
    name, integers = f"{weight.name}/dequantize/0", given.pop("integers")
    return rewriter.add_call(at, weight, name, fake_quant.dequantize_blocks, integers, **given)
