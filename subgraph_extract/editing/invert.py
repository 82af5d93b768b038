"""Works out what a model must store for one of its computed constants to have a given value."""

from __future__ import annotations

import torch
from torch import Tensor

from ..graph import fake_quant, ops
from ..graph.interpreter import evaluate
from ..graph.node import Node, ancestors
from ..matching.layers import constants_of

Edits = dict[Node, Tensor]


def invert(node: Node, target: Tensor) -> Edits:
    """A guess, made by undoing each call down to the largest stored tensor. Check it."""
    stored = constants_of(node)[:1]
    carriers = set(stored)
    for step in ancestors([node], lambda _: False):
        if any(source in carriers for source in step.inputs):
            carriers.add(step)
    target = target.to(torch.promote_types(target.dtype, torch.float32))
    while node.kind != "constant":
        sources = [
            x for x in node.inputs if x in carriers and evaluate(x).numel() == target.numel()
        ]
        if not sources:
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


def _undo(node: Node, source: Node, target: Tensor) -> Tensor:
    """The value of `source` for which `node` is `target`. What need not change keeps its value."""
    before, after = evaluate(source), evaluate(node)
    if node.kind in ops.RESHAPES | {"getattr", "flip"}:  # `.T` is an attribute.
        positions = torch.arange(target.numel(), device=target.device).view(before.shape)
        moved = evaluate(node, {source: positions})
        return target.flatten()[moved.flatten().argsort()].view(before.shape)
    wanted = target
    if node.op in (fake_quant.quantize, fake_quant.dequantize):
        given = evaluate(node.kwargs)
        scale, zero = given["scale"], given["zero_point"]
        scale = fake_quant.along(scale, given.get("axis"), target)
        zero = 0 if zero is None else fake_quant.along(zero, given.get("axis"), target)
        wanted = target / scale + zero if node.kind == "dequantize" else (target - zero) * scale
    elif node.kind in ("add", "sub", "mul", "div") and len(node.args) == 2:
        first = node.args[0] is source
        other = evaluate(node.args[1] if first else node.args[0])
        if node.kind == "add":
            wanted = target - other
        elif node.kind == "sub":
            wanted = other + target if first else other - target
        else:
            wanted = target / other if node.kind == "mul" else target * other
    before, after = (t.dequantize() if t.is_quantized else t for t in (before, after))
    same = torch.isclose(target, after.to(target.dtype), rtol=1e-6, atol=0) | ~wanted.isfinite()
    shape = before.shape
    return torch.where(same.reshape(shape), before, wanted.reshape(shape)).to(target.dtype)
