"""Adds nodes and constants to an ONNX graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir


def insert_on_input(
    graph: ir.Graph, user: ir.Node, op: str, suffix: str, *operands: Any
) -> ir.Value:
    """Lead `user`'s first input through a new node, whose output is named after `user`'s."""
    x: Any = user.inputs[0]
    y = ir.val(f"{user.outputs[0].name}{suffix}", x.dtype, x.shape)
    graph.insert_before(user, ir.node(op, [x, *operands], outputs=[y]))
    user.replace_input_with(0, y)
    return y


def add_initializer(graph: ir.Graph, name: str, values: np.ndarray, kind: ir.DataType) -> ir.Value:
    tensor = ir.tensor(np.asarray(values).astype(kind.numpy()), kind)
    value = ir.val(name, kind, values.shape, const_value=tensor)
    graph.register_initializer(value)
    return value
