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


def same_padding(shape: Any, kernel: Any, stride: Any, dilation: Any) -> list[int]:
    """TensorFlow's "same" padding for an input of this shape, in the order that `F.pad` takes."""
    amounts = []
    for axis in range(-1, -len(kernel) - 1, -1):
        reach = (kernel[axis] - 1) * dilation[axis] + 1
        lack = reach - 1 - (shape[axis] - 1) % stride[axis]
        total = (lack + abs(lack)) // 2  # max(lack, 0), without a branch on a symbolic size.
        amounts += [total // 2, total - total // 2]
    return amounts


def step(node: Node, values: Mapping[int, Any], op: Any = None) -> Any:
    """Compute one node from the values of earlier ones, with its own operation or with `op`."""
    args, kwargs = map_leaves(
        (node.args, node.kwargs), lambda x: values[x.index] if isinstance(x, Node) else x
    )
    op = node.op if op is None else op
    return op(*args, **kwargs)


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

    With `replaced`, the value that it would have if those nodes had these values.
    """
    if not isinstance(target, Node):
        return map_leaves(target, lambda x: evaluate(x, replaced) if isinstance(x, Node) else x)

    def known(node: Node) -> bool:
        if replaced:
            return node in replaced or (
                node.value is not None and node.kind in ("constant", "size")
            )
        return node.value is not None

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
