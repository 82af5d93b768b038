"""Runs nodes, and defines the few operations that only this library's graphs contain."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtractionError, GuardError
from .node import Node, ancestors, map_leaves


def after(value: Tensor, write: Any) -> Tensor:
    """`value`, once `write` has changed its memory. It gives an in-place operation an edge."""
    return value


def guard(value: Any, expected: Any, message: str) -> None:
    """Refuse to go on when a size or a branch is not what the recording saw."""
    if isinstance(value, Tensor):
        holds = (value == value.new_tensor(expected)).all()
        if torch.compiler.is_compiling():
            torch._assert_async(holds, message)
            return
    else:
        holds = value == expected
    if not holds:
        raise GuardError(message)


def step(node: Node, values: Mapping[int, Any]) -> Any:
    """Compute one node from the values of earlier ones."""
    args, kwargs = map_leaves(
        (node.args, node.kwargs), lambda x: values[x.index] if isinstance(x, Node) else x
    )
    assert node.op is not None
    return node.op(*args, **kwargs)


def last_uses(nodes: Sequence[Node], kept: Sequence[Node]) -> dict[int, list[int]]:
    """For each node's index, the values that can be freed once it has run."""
    last = {source.index: node.index for node in nodes for source in (node, *node.inputs)}
    for node in kept:
        last.pop(node.index, None)
    freed: dict[int, list[int]] = {node.index: [] for node in nodes}
    for source, user in last.items():
        freed[user].append(source)
    return freed


def evaluate(target: Any, replaced: Mapping[Node, Tensor] | None = None) -> Any:
    """The value of an argument that does not depend on the inputs' data.

    With `replaced`, the value that it would have if those constants were changed.
    """
    if not isinstance(target, Node):
        return map_leaves(target, lambda x: evaluate(x, replaced) if isinstance(x, Node) else x)

    def known(node: Node) -> bool:
        return node.value is not None and (not replaced or node.kind in ("constant", "size"))

    if known(target) and not replaced:
        return target.value
    nodes = ancestors([target], known)
    written = {base for node in nodes for base in node.writes}
    values: dict[int, Any] = {}
    with torch.no_grad():
        for node in nodes:
            if known(node):
                value = (replaced or {}).get(node, node.value)
                values[node.index] = value.clone() if node.base in written else value
            elif node.op is None:
                raise ExtractionError(
                    f"{target.name!r} depends on the size or type of an input, which this graph "
                    "does not hold. Pass example_inputs."
                )
            else:
                values[node.index] = step(node, values)
    return values[target.index]
