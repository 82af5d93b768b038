"""Works out what a model must store for one of its computed constants to have a given value."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..ir import fake_quant
from ..ir.interpreter import evaluate
from ..ir.node import Node, ancestors, constants_of
from ..ir.quantizer_call import is_movement, rearranged, size_of
from ..ir.quantizer_kinds import rounds
from ..ir.written_out import is_unpacked
from ..support.devices import at_least_float32

Edits = dict[Node, Tensor]
"""New values for a model's stored tensors."""


def invert(node: Node, target: Tensor, fixed: Collection[Node] = ()) -> Edits:
    """A guess, made by undoing each call down to the largest stored tensor that is not `fixed`.

    Check it.
    """
    carriers = set([x for x in constants_of(node) if x not in fixed][:1])
    for step in ancestors([node], lambda _: False):
        if any(source in carriers for source in step.inputs):
            carriers.add(step)
    target = target.to(node.device, at_least_float32(target.dtype)).reshape(node.shape or ())
    while node.kind != "constant":
        if is_movement(node) and _before_moving(node).shape is not None:
            node, target = _move_back(node, target)
            continue
        if is_unpacked(node) and node.kind == "stack":
            low, high = target.round().clamp(0, 15).unbind(-1)
            node, target = node.args[0][0].args[0], low + 16 * high
            continue
        sources = [x for x in node.inputs if x in carriers and size_of(x) == target.numel()]
        if not sources or node.kind == "dequantized_copy":
            return {}
        source = min(sources, key=lambda x: (x.dtype == torch.bool, x.index))
        if node.kind == "weight_norm":
            length = torch.norm_except_dim(target, 2, evaluate(node.args[2]))
            direction = torch.where(length == 0, evaluate(source), target)
            return invert(source, direction) | invert(node.args[1], length)
        node, target = source, _undo(node, source, target)
    old = node.value
    if not old.is_floating_point():
        target = target.round().clamp(torch.iinfo(old.dtype).min, torch.iinfo(old.dtype).max)
    return {node: target.to(old.dtype).reshape(old.shape)}


def _before_moving(node: Node) -> Node:
    while is_movement(node):
        node = node.args[0]
    return node


def _move_back(end: Node, target: Tensor) -> tuple[Node, Tensor]:
    """The tensor that `end` rearranges or is a part of, with `target` in those places."""
    start = _before_moving(end)
    positions = torch.arange(size_of(start), device=target.device).view(start.shape or ())
    moved = rearranged(positions, start, end)
    if moved.numel() == positions.numel() and moved.is_set_to(positions.view(moved.shape)):
        return start, target.reshape(start.shape or ())
    whole = evaluate(start).to(target.dtype, copy=True).contiguous()
    whole.view(-1)[moved.flatten()] = target.flatten()
    return start, whole


def _undo(node: Node, source: Node, target: Tensor) -> Tensor:
    """The value of `source` for which `node` is `target`. What need not change keeps its value.

    A toolkit's kernel may round a tie otherwise than our copy of it does. Such a value changes.
    """
    wanted = _inverse(node, source, target)
    values = [old := evaluate(source), evaluate(node)]
    if rounds(node):
        values.append(evaluate(node, {source: old}))
    before, *results = (x.dequantize() if x.is_quantized else x for x in values)
    matches = [torch.isclose(target, y.to(target.dtype), rtol=1e-6, atol=0) for y in results]
    same = torch.stack(matches).all(0) | ~wanted.isfinite()
    shape = before.shape
    return torch.where(
        same.reshape(shape), before.to(target.dtype), wanted.reshape(shape).to(target.dtype)
    )


def _inverse(node: Node, source: Node, target: Tensor) -> Tensor:
    """A call that has no rule here, such as a cast or a fake-quantizer, should keep the target."""
    if node.op in (fake_quant.quantize, fake_quant.dequantize):
        given = evaluate(node.kwargs)
        scale, zero = (
            fake_quant.along(0 if x is None else x, given.get("axis"), target)
            for x in (given["scale"], given["zero_point"])
        )
        return target / scale + zero if node.kind == "dequantize" else (target - zero) * scale
    if node.op is fake_quant.dequantize_blocks:
        given = evaluate(node.kwargs)
        blocks, scale, zero = fake_quant.in_blocks(
            target, given["scale"], given["zero_point"], given["block_size"]
        )
        return (blocks / scale + zero).reshape(target.shape)
    if node.kind == "exp":
        return target.log()
    if node.kind not in ("add", "sub", "mul", "div") or len(node.args) != 2:
        return target
    is_first = node.args[0] is source
    other = evaluate(node.args[1] if is_first else node.args[0])
    if node.kind == "add":
        return target - other
    if node.kind == "sub":
        return other + target if is_first else other - target
    if node.kind == "mul":
        return target / other
    return target * other if is_first else other / target
