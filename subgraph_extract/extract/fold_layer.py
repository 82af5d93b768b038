"""What both kinds of whole-model folding share: when it is sound, and the new tensors."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..ir import chain, ops
from ..ir.cuts import cut
from ..ir.interpreter import evaluate
from ..ir.layers import Match
from ..ir.node import Call, Depends, Node
from .block import Block, foldable_steps
from .build import build_block
from .region import Region, cut_of


class Unfoldable(Exception):
    """The reason that a batch norm stays."""


class FoldedTensors(NamedTuple):
    """The weight and bias with which a layer and its steps do without the batch norm."""

    weight: Tensor
    bias: Tensor

    def is_in(self, match: Match) -> bool:
        found = evaluate([match.weight, match.node.kwargs["bias"]])
        return found[1] is not None and all(map(torch.equal, self, found))


def check_wiring(match: Match) -> None:
    if match.unfoldable:
        raise Unfoldable(match.unfoldable.partition(": ")[2])
    if any(source.depends for source in match.node.inputs[1:] if source.shape is not None):
        raise Unfoldable("the layer's weight depends on the size of the input")
    for node in (match.node, *match.chain[:-1]):
        if len(match.tape.readers(node)) > 1 or node in match.tape.outputs:
            raise Unfoldable(f"the output of {match.name!r} has a second consumer")


def folded_tensors(match: Match) -> FoldedTensors:
    """Steps between the layer and the batch norm stay in the model, and are allowed for."""
    block = build_block(match, "frozen")
    steps = foldable_steps(block)
    if block.affine is not None:
        staying = block.affine.coefficients()
        if not staying.gain.all():
            raise Unfoldable("a step before it multiplies a channel by zero")
        steps = steps.then(staying.inverse())
    return FoldedTensors(*steps.fold(block.op, block.weight, block.bias))


def holds_plainly(module: nn.Module, match: Match) -> bool:
    """Whether the layer's tensors are the module's `weight` and `bias`, with nothing between."""
    bias = match.node.kwargs["bias"]
    plain = match.weight.kind == "constant" and (bias is None or bias.kind == "constant")
    return plain and module._parameters.keys() >= {"weight", "bias"}


def give(module: nn.Module, tensors: FoldedTensors) -> nn.Module:
    trainable = module.weight.requires_grad
    module.weight, module.bias = (nn.Parameter(t, bool(trainable)) for t in tensors)
    return module


def as_block(module: nn.Module, match: Match, call: Call, tensors: FoldedTensors) -> Block:
    """A block to stand in for a module that computes its weight.

    It trains if that did, unless it would leave a grid.
    """
    pads = [pad for pad in match.pads if pad in call]
    alone = Match(match.tape, match.name, match.node, pads, [])
    if match.tape.boundary(call) != ([alone.input], [match.node]) or not call.name:
        raise Unfoldable("the layer's weight is computed, in a module that does other work too")
    block = build_block(alone, "frozen")
    if isinstance(block.pad, Region) and not cut_of(block.pad).takes_any_size():
        raise Unfoldable("the layer's weight is computed, and its padding is fixed to one size")
    give(block, tensors)
    trains = any(x.requires_grad for x in module.parameters())
    return block.requires_grad_(trains and block.layer.grid is None)


def remainder(match: Match, call: Call) -> nn.Module:
    """What the batch norm's module does besides, such as an activation."""
    tape, last = match.tape, match.chain[-1]
    inputs, outputs = tape.boundary(call)
    first: Node | None = chain.activation_of(match.norm[0])
    while first and first in call and ops.is_identity(first):
        first = first.args[0]
    if inputs != [first] or last not in call or len(outputs) != 1 or not call.name:
        raise Unfoldable("it is not the start of a module of its own; fold the exported model")
    rest = [node for node in tape.nodes[last.index + 1 : call.stop] if node.depends is Depends.DATA]
    if not rest:
        return nn.Identity().eval()
    region = Region(cut(tape, [last], outputs, last.index + 1, call.stop))
    if not cut_of(region).takes_any_size():
        raise Unfoldable("the rest of its module is fixed to one size")
    return region
