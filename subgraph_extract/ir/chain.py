"""The one pattern: after a layer, a chain of steps that scale and shift each channel."""

from typing import Any

import torch

from . import ops
from .channel_affine import ChannelAffine
from .interpreter import evaluate
from .linear_op import LinearOp
from .node import Depends, Node, Tape

ARITHMETIC = ("add", "sub", "mul", "div")


def activation_of(step: Node) -> Node | None:
    """The one argument of a node that holds activations."""
    data = [source for source in step.inputs if source.depends is Depends.DATA]
    return data[0] if len(data) == 1 else None


def is_batch_norm(node: Node) -> bool:
    if node.kind != "batch_norm" or not ops.is_normalized(node) or node.kwargs["training"]:
        return False
    return all(source.depends is Depends.NOTHING for source in node.inputs[1:])


def is_step(node: Node, layer: Node) -> bool:
    source = activation_of(node)
    if source is None or node.opaque:
        return False
    if is_batch_norm(node) or ops.is_identity(node):
        return node.args[0] is source
    if node.kind not in ARITHMETIC or len(node.args) != 2 or node.kwargs:
        return False
    if node.args[0] is not source and node.kind not in ("add", "mul"):
        return False
    other = operand(node)
    if not isinstance(other, Node):
        return isinstance(other, int | float)
    if other.depends or other.shape is None or node.dtype != source.dtype:
        return False
    op = LinearOp.of(layer)
    if len(other.shape) > len(layer.shape or op.weight_shape):
        return False
    sizes = enumerate(other.shape, -len(other.shape))
    return all(size == 1 or (axis, size) == (op.channel_axis, op.channels) for axis, size in sizes)


def operand(step: Node) -> Any:
    """The constant that an arithmetic step applies."""
    first, second = step.args
    return second if first is activation_of(step) else first


def follow(tape: Tape, layer: Node, after: Node | None = None) -> list[Node]:
    """The steps from a layer to its batch norm. With none, those in the layer's own module.

    With `after`, those that it would have if all up to there were folded into it.
    """
    best: list[Node] = []
    pending: list[list[Node]] = [[]]
    while pending:
        chain = pending.pop()
        if chain and is_batch_norm(chain[-1]):
            return chain
        own = layer.call and all(step.call == layer.call for step in chain)
        if chain and chain[-1].kind in ARITHMETIC and norm_start(best) is None:
            best = chain if own or norm_start(chain) is not None else best
        readers = tape.readers(chain[-1] if chain else after or layer)
        pending += [[*chain, node] for node in reversed(readers) if is_step(node, layer)]
    return best


def norm_start(chain: list[Node]) -> int | None:
    """Where the batch norm begins, if the chain ends in one, or in a multiply and an add."""
    real = [position for position, step in enumerate(chain) if not ops.is_identity(step)]
    if real and is_batch_norm(chain[real[-1]]):
        return real[-1]
    kinds = [chain[position].kind for position in real[-2:]]
    if kinds != ["mul", "add"] or not getattr(operand(chain[real[-1]]), "shape", None):
        return None
    return real[-2]


def coefficients(steps: list[Node], op: LinearOp) -> ChannelAffine:
    """What arithmetic steps amount to, on the CPU."""
    total = ones, zeros = ChannelAffine.identity(op.channels, "cpu")
    for step in steps:
        if step.kind in ARITHMETIC:
            value = torch.as_tensor(
                evaluate(operand(step)), dtype=ones.dtype, device="cpu"
            ).flatten()
            if step.kind in ("mul", "div"):
                total = total.then(ChannelAffine(getattr(ones, step.kind)(value), zeros))
            else:
                total = total.then(ChannelAffine(ones, getattr(zeros, step.kind)(value)))
    return total
