"""Finds values that look constant, but came from the inputs through NumPy or TorchScript."""

from typing import Any

import torch

from ..ir.node import Depends, Node, Tape
from ..support.tolerances import is_identical
from ..support.trees import leaves

_REASON = (
    "it comes from the inputs by way of code that torch cannot see, such as NumPy or float(), or "
    "from a random draw; use torch calls there"
)


def perturb(tensor: torch.Tensor) -> torch.Tensor:
    """Other values that are as likely to be valid, and to take the same branches."""
    if tensor.is_floating_point():
        return tensor * 0.9 + 0.01
    return tensor.flatten().roll(1).view_as(tensor)


def mark_untraced(tape: Tape, unowned_constants: list[Node], second: Tape | None) -> None:
    """Mark what differs in a second recording, made on other values, and all that follows."""
    twins = {node.name: node for node in second.nodes} if second else {}
    suspects = {node for node in unowned_constants if node.kind == "constant"}
    for node in tape.nodes:
        twin = twins.get(node.name)
        if node in suspects:
            leaked = twin is None or not is_identical(node.value, twin.value)
        else:
            leaked = (
                node.kind != "guard" and twin is not None and _literals(node) != _literals(twin)
            )
        if leaked:
            node.opaque = node.opaque or _REASON
        follows = any(source.depends is Depends.DATA for source in node.inputs)
        if leaked or (follows and node.kind not in ("size", "len")):
            node.depends, node.value = Depends.DATA, None


def _literals(node: Node) -> list[Any]:
    found = (x for x in leaves((node.args, node.kwargs)) if not isinstance(x, Node))
    return [x.tobytes() if hasattr(x, "tobytes") else repr(x) for x in found]
