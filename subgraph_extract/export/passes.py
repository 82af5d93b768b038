"""What is done to the exporter's graph before it is saved."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from .qdq import BITS, LAYER, LAYER_SCOPE

LAYER_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
SEEN_THROUGH = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"}
"""onnxruntime moves quantizers across these by itself."""
_MOVING_OPS = SEEN_THROUGH | {"Flatten", "Identity", "Expand", "Gather", "Resize", "Split", "Cast"}


def tidy(model: ir.Model, layers: list[str]) -> None:
    """Drop what is unused or there twice, and the exporter's stack traces. Name the layers."""
    names = {node: _layer_of(node, layers) for node in model.graph if node.op_type in LAYER_OPS}
    common.DeduplicateHashedInitializersPass()(model)  # Tied weights.
    _store_weights(model.graph)
    common.RemoveUnusedNodesPass()(model)
    common.ClearMetadataAndDocStringPass()(model)
    for node, name in names.items():
        if name is not None:
            node.name = node.metadata_props[LAYER] = name
    common.NameFixPass()(model)


def unsign_beside_moves(graph: ir.Graph) -> None:
    """From opset 21, onnxruntime cannot load a signed pair beside an operator that moves values."""
    for node in graph:
        if node.op_type != "QuantizeLinear" or node.outputs[0].dtype != ir.DataType.INT8:
            continue
        pair = [node, *node.successors()]
        before = [x for x in node.predecessors() for x in (x, *x.predecessors()[:1])]
        near = [*before, *(user for part in pair[1:] for user in part.successors())]
        if any(other.op_type in _MOVING_OPS for other in near):
            zero = array_of(node.inputs[2]).astype(np.int16) + 128
            shifted = add_initializer(
                graph, f"{node.outputs[0].name}.zero", zero, ir.DataType.UINT8
            )
            node.outputs[0].dtype = ir.DataType.UINT8
            for part in pair:
                part.replace_input_with(2, shifted)


def name_ports(values: Sequence[ir.Value], names: Sequence[str]) -> None:
    """Any other value that has one of these names is renamed by `tidy`."""
    for value, name in zip(values, names, strict=False):
        value.name = name


def name_axes(graph: ir.Graph, axes: Mapping[ir.Value, Mapping[int, str]]) -> None:
    """An input's name for a size holds wherever that size appears."""
    names: dict[Any, str] = {}
    for value, named in axes.items():
        for axis, name in named.items():
            if value.shape and isinstance(size := value.shape[axis], ir.SymbolicDim):
                names.setdefault(size.value, name)
    for value in (*graph.inputs, *(y for node in graph for y in node.outputs)):
        if value.shape:
            value.shape = ir.Shape([names.get(getattr(x, "value", None), x) for x in value.shape])


def keep_float64_ports(graph: ir.Graph, inputs: list[bool], outputs: list[bool]) -> None:
    """Where these are true, the file takes or gives float64, although it computes in float32."""
    for value, is_double in zip(graph.inputs, inputs, strict=False):
        if is_double:
            cast = ir.node("Cast", [value], {"to": ir.DataType.FLOAT})
            for user, position in list(value.uses()):
                if user is not cast:
                    user.replace_input_with(position, cast.outputs[0])
            graph.insert_before(graph[0], cast)
            value.dtype = ir.DataType.DOUBLE
    for position, (value, is_double) in enumerate(zip(list(graph.outputs), outputs, strict=False)):
        if is_double:
            wide = ir.val(value.name, ir.DataType.DOUBLE, value.shape)
            value.name = f"{value.name}.float32"
            graph.append(ir.node("Cast", [value], {"to": ir.DataType.DOUBLE}, outputs=[wide]))
            graph.outputs[position] = wide


def _layer_of(node: ir.Node, layers: list[str]) -> str | None:
    found = re.search(rf"{LAYER_SCOPE}(\d+)", node.metadata_props.get("namespace", ""))
    return found and layers[int(found[1])]


def _store_weights(graph: ir.Graph) -> None:
    """Torch has no 4-bit tensors to export, so they are narrowed here.

    Each weight also gets a zero point of its own, as onnxruntime's `x64quantprecision` needs.
    """
    narrowed: dict[Any, ir.Value] = {}
    for node in graph:
        if BITS not in node.metadata_props:
            continue
        integers: Any = node.inputs[0]
        kind, name = integers.dtype, node.outputs[0].name
        if node.metadata_props[BITS] == "4":
            kind = ir.DataType.INT4 if kind == ir.DataType.INT8 else ir.DataType.UINT4
            if integers not in narrowed:
                narrowed[integers] = add_initializer(graph, f"{name}.0", array_of(integers), kind)
            node.replace_input_with(0, narrowed[integers])
        node.replace_input_with(
            2, add_initializer(graph, f"{name}.2", array_of(node.inputs[2]), kind)
        )


def insert_on_input(
    graph: ir.Graph, user: ir.Node, op: str, suffix: str, *operands: Any
) -> ir.Value:
    """Lead `user`'s first input through a new node, whose output is named after `user`'s."""
    x: Any = user.inputs[0]
    y = ir.val(f"{user.outputs[0].name}{suffix}", x.dtype, x.shape)
    graph.insert_before(user, ir.node(op, [x, *operands], outputs=[y]))
    user.replace_input_with(0, y)
    return y


def array_of(value: Any) -> np.ndarray:
    return ir.convenience.get_const_tensor(value).numpy()  # type: ignore[union-attr]


def add_initializer(graph: ir.Graph, name: str, values: np.ndarray, kind: ir.DataType) -> ir.Value:
    tensor = ir.tensor(np.asarray(values).astype(kind.numpy()), kind)
    value = ir.val(name, kind, values.shape, const_value=tensor)
    graph.register_initializer(value)
    return value
