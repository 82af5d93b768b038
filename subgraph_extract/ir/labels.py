"""Says where a tensor is, in the model's own words."""

from __future__ import annotations

from ..support.models import NNCF_HOOKS
from . import ops, quantizer_kinds
from .node import Depends, Node, Tape


def label_of(tape: Tape, node: Node) -> str:
    """Such as "output of `layer1.0.bn2`", or "`add` in `layer1.0`"."""
    while node.args and isinstance(node.args[0], Node) and _adds_nothing(node):
        node = node.args[0]
    if node in tape.inputs:
        names = tape.calls[""].input_names or []
        name = names[tape.inputs.index(node)] if len(names) == len(tape.inputs) else "0"
        return "the input" if name[0].isdigit() and not tape.inputs[1:] else f"input `{name}`"
    call = tape.calls[node.call]
    later = tape.nodes[node.index + 1 : call.stop]
    if call.path and all(x.depends is not Depends.DATA or _adds_nothing(x) for x in later):
        return f"output of `{call.name}`"
    return f"`{node.kind}` in " + (f"`{call.name}`" if call.name else "the model")


def _adds_nothing(node: Node) -> bool:
    """A copy, or a toolkit's own work."""
    is_hook = NNCF_HOOKS in node.call
    return is_hook or node.kind == "after" or ops.is_identity(node) or quantizer_kinds.rounds(node)
