"""Makes modules of what matching found."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

from ..ir import chain
from ..ir.cut import Cut
from ..ir.interpreter import evaluate
from ..ir.layers import Layer, Match
from ..ir.linear_op import LinearOp
from ..ir.node import Depends, Node
from .affine import Affine, FrozenBatchNorm
from .block import Block, folded
from .padding import padding_of
from .region import Region

BATCHNORM_MODES = ("frozen", "folded", "omitted")


def build_block(match: Match, batchnorm: str, consume: bool = False, padded: bool = True) -> Block:
    """With `consume`, the block takes a computed weight from the tape instead of copying it."""
    layer, given = match.layer, evaluate(match.node.kwargs)
    weight, bias = given.pop("weight"), _copy(given.pop("bias"))
    computed = match.weight.op is not None and match.weight.base == match.weight.index
    if consume and computed and weight.untyped_storage().nbytes() == weight.nbytes:
        match.weight.value = None
    else:
        weight = _copy(weight)
        weight = weight.contiguous() if weight.dim() == 2 else weight  # It may be a transpose.
    block = Block(layer, _plain(weight), bias, given, padding_of(match) if padded else None)
    block.affine = _affine(match.steps, match.op, weight)
    if match.norm and batchnorm != "omitted":
        block.batchnorm, block.holds_norm = _norm(match, weight), True
    block.foldable, block.source_inputs = not match.unfoldable, match.tape.example
    return (folded(block) if batchnorm == "folded" else block).eval()


def bare_block(match: Match, batchnorm: str, layer: Layer | None = None) -> Block:
    """For a region, which keeps the layer's padding and guards as nodes of its own."""
    bare = dataclasses.replace(match, pads=[])
    if layer is not None:  # It is known already, and its grid takes time to confirm.
        vars(bare)["layer"] = layer
    return build_block(bare, batchnorm, padded=False)


def build_region(cuts: list[Cut], matches: Collection[Match], batchnorm: str) -> Region:
    if batchnorm != "frozen":
        cuts = [_with_blocks(cut, matches, batchnorm) for cut in cuts]
    return Region(*cuts)


def _with_blocks(cut: Cut, matches: Iterable[Match], batchnorm: str) -> Cut:
    """Each layer that has a batch norm is replaced by its block."""
    nodes = {node.index: node for node in cut.nodes}
    for match in matches:
        last = match.output()
        if match.norm and last.index in nodes and match.node.index in nodes:
            if batchnorm == "omitted":
                nodes[last.index] = _replaced(last, "clone", Tensor.clone, match.output("omitted"))
            elif match.can_fold:
                block = bare_block(match, batchnorm)
                nodes[last.index] = _replaced(last, "module", block, match.node.args[0])
                nodes[last.index].call = match.name
    return dataclasses.replace(cut, nodes=list(nodes.values()))


def _replaced(node: Node, kind: str, op: Any, source: Node) -> Node:
    fields = {"args": (source,), "kwargs": {}, "inputs": (source,), "writes": (), "gradient": ""}
    return dataclasses.replace(node, kind=kind, op=op, depends=Depends.DATA, **fields)  # type: ignore[arg-type]


def _affine(steps: list[Node], op: LinearOp, like: Tensor) -> Affine | None:
    if not any(step.kind in ("add", "sub", "mul", "div") for step in steps):
        return None
    gain, shift = (t.to(like.device, like.dtype) for t in chain.coefficients(steps, op))
    return Affine(gain, shift, len(op.kernel))


def _norm(match: Match, like: Tensor) -> FrozenBatchNorm | Affine | None:
    if not chain.is_batch_norm(match.norm[0]):
        return _affine(match.norm, match.op, like)
    given = evaluate(match.norm[0].kwargs)
    tensors = {k: _copy(x) for k, x in given.items() if k not in ("eps", "training", "momentum")}
    return FrozenBatchNorm(given["eps"], **tensors)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().as_subclass(Tensor)


def _copy(tensor: Any) -> Any:
    return None if tensor is None else _plain(tensor).clone()
