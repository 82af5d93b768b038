"""What is done to the exporter's graph before it is saved."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from .onnx_graph import LAYER_OPS, add_initializer, array_of
from .qdq import BITS, LAYER, LAYER_SCOPE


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


def keep_port_types(graph: ir.Graph, inputs: list[Any], outputs: list[Any]) -> None:
    """Where a type is given, the file takes or gives that, although it computes in float32."""
    for value, kind in zip(graph.inputs, inputs, strict=False):
        if kind and value.dtype == ir.DataType.FLOAT:
            cast = ir.node("Cast", [value], {"to": ir.DataType.FLOAT})
            for user, position in list(value.uses()):
                if user is not cast:
                    user.replace_input_with(position, cast.outputs[0])
            graph.insert_before(graph[0], cast)
            cast.outputs[0].dtype, cast.outputs[0].shape, value.dtype = (
                value.dtype,
                value.shape,
                kind,
            )
    for position, (value, kind) in enumerate(zip(list(graph.outputs), outputs, strict=False)):
        if kind and value.dtype == ir.DataType.FLOAT:
            kept = ir.val(value.name, kind, value.shape)
            value.name = f"{value.name}.float32"
            graph.append(ir.node("Cast", [value], {"to": kind}, outputs=[kept]))
            graph.outputs[position] = kept


def _layer_of(node: ir.Node, layers: list[str]) -> str | None:
    found = re.search(rf"{LAYER_SCOPE}(\d+)", node.metadata_props.get("namespace", ""))
    return found and layers[int(found[1])]


def _store_weights(graph: ir.Graph) -> None:
    """Torch has no 4-bit tensors to export, so they are narrowed here.

    Each weight also gets a zero point of its own, as onnxruntime's `x64quantprecision` needs.
    """
    narrowed: dict[Any, ir.Value] = {}
    for node in graph:
        if BITS not in node.metadata_props or not node.outputs[0].uses():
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
