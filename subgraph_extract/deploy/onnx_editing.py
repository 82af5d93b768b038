"""Adds nodes and constants to an ONNX graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from .onnx_patterns import HIDDEN


def insert_on_input(
    graph: ir.Graph, user: ir.Node, op: str, suffix: str, *operands: Any
) -> ir.Value:
    """Lead `user`'s first input through a new node, whose output is named after `user`'s."""
    x: Any = user.inputs[0]
    y = ir.val(f"{user.outputs[0].name}{suffix}", x.dtype, x.shape)
    graph.insert_before(user, ir.node(op, [x, *operands], outputs=[y]))
    user.replace_input_with(0, y)
    return y


def insert_on_output(graph: ir.Graph, source: ir.Node, op: str, *operands: Any) -> ir.Node:
    """Lead `source`'s output through a new node, which takes over its name and its readers."""
    y: Any = source.outputs[0]
    result = ir.val(y.name, y.dtype, y.shape)
    y.replace_all_uses_with(result, replace_graph_outputs=True)
    y.name += f".before_{op}"
    graph.insert_after(source, node := ir.node(op, [y, *operands], outputs=[result]))
    return node


def add_initializer(graph: ir.Graph, name: str, values: np.ndarray, kind: ir.DataType) -> ir.Value:
    tensor = ir.tensor(np.asarray(values).astype(kind.numpy()), kind)
    value = ir.val(name, kind, values.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def copy_inputs(graph: ir.Graph, users: Iterable[ir.Node]) -> bool:
    listed = list(dict.fromkeys(users))
    for user in listed:
        floor = floor_for(graph, user.inputs[0])
        insert_on_input(graph, user, "Max", f".{len(graph)}{HIDDEN}", floor)
    return bool(listed)


def floor_for(graph: ir.Graph, x: Any) -> ir.Value:
    """A copy is a `Max` with minus infinity, because OpenVINO sees through any plainer one."""
    name = f"{x.name}.floor{len(graph)}"
    return add_initializer(graph, name, np.array(-np.inf), x.dtype or ir.DataType.FLOAT)
