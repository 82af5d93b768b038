"""Recognises TensorFlow's "same" padding where the code that computes it branches on sizes."""

import bisect

import torch
from torch import nn

from ..ir import ops
from ..ir.interpreter import evaluate
from ..ir.node import Call, Depends, Node, Tape
from ..ir.primitives import same_padding
from ..support.memory import ignoring
from ..support.models import device_of, modules_by_path
from .eager import record
from .recorder import Recorder


def find_same_padding(model: nn.Module, tape: Tape) -> None:
    """Run each doubtful module at a stride's worth of sizes, and compare with the formula."""
    tests = [guard.index for guard in tape.guards if guard.depends is Depends.SIZES]
    modules = modules_by_path(model) if tests else {}
    for conv in tape.nodes if tests else ():
        if conv.kind not in ops.CONVOLUTIONS or conv.shape is None:
            continue
        x = _unpadded(conv)
        for call in tape.enclosing(conv):
            if x is not conv.args[0] and conv.args[0] not in call:
                continue
            if tape.boundary(call)[0] != [x] or call.path not in modules:
                break
            if bisect.bisect(tests, call.start) < bisect.bisect(tests, conv.index):
                with ignoring(Exception):  # It does not take other sizes.
                    if _follows_formula(modules[call.path], call, tape, conv):
                        tape.same_padded.add(conv.index)
                break


def _unpadded(conv: Node) -> Node:
    source = conv.args[0]
    return source.args[0] if source.kind == "pad" else source


def _follows_formula(module: nn.Module, call: Call, tape: Tape, conv: Node) -> bool:
    x, given = _unpadded(conv), evaluate(conv.kwargs)
    kernel, stride, dilation = given["weight"].shape[2:], given["stride"], given["dilation"]
    ordinal = sum(node.kind == conv.kind for node in tape.nodes[call.start : conv.index])
    assert x.shape is not None
    if isinstance(given["padding"], str) or any(given["padding"]):
        return False
    ever_pads = x is not conv.args[0]
    for extra in range(max(stride) + 1):
        shape = [*x.shape[: -len(kernel)], *(size + extra for size in x.shape[-len(kernel) :])]
        probe = torch.zeros(shape, dtype=x.dtype, device=device_of(module))
        nodes = record(module, ((probe,), {}), Recorder(symbolic=False)).nodes
        twin = [node for node in nodes if node.kind == conv.kind][ordinal]
        pad = twin.args[0].kwargs if twin.args[0].kind == "pad" else {"pad": (), "mode": "constant"}
        expected = same_padding(shape, kernel, stride, dilation)
        amounts = [*pad["pad"], *[0] * (len(expected) - len(pad["pad"]))]
        if amounts != expected or pad["mode"] != "constant" or pad.get("value"):
            return False
        if _unpadded(twin).kind != "input" or twin.kwargs["padding"] != given["padding"]:
            return False
        ever_pads |= any(expected)
    return ever_pads
