"""Reads and edits an ONNX graph: what made a value, what reads it, and on which grid."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

LAYER_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
SEEN_THROUGH = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"}
"""onnxruntime moves quantizers across these by itself."""

KEEP_GRID = SEEN_THROUGH | {"Concat", "Split", "Flatten", "Pad", "Resize", "Relu", "DepthToSpace"}
HIDDEN = ".hidden"
"""Ends the name of a copy that hides its value from a runtime's optimizer."""


def only_user(node: ir.Node) -> ir.Node | None:
    users = node.successors()
    return users[0] if len(users) == 1 and not node.outputs[0].is_graph_output() else None


def dequantizer_of(value: Any, across: Collection[str]) -> ir.Node | None:
    """The node whose one scale and zero point hold for all of a value."""
    node = value.producer()
    if op_of(value) == "DequantizeLinear":
        return node if is_constant(node.inputs[1]) and array_of(node.inputs[1]).size == 1 else None
    op = HIDDEN if str(value.name).endswith(HIDDEN) else op_of(value)
    if op not in across or _makes_values(node):
        return None
    parts = node.inputs if node.op_type == "Concat" else node.inputs[:1]
    first, *others = (dequantizer_of(part, across) for part in parts)
    return first if first and all(x and grid_of(x) == grid_of(first) for x in others) else None


def _makes_values(node: ir.Node) -> bool:
    if node.op_type == "Pad":
        return not all(map(is_zero, node.inputs[2:3]))
    return node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest"


def grid_of(node: ir.Node) -> tuple[float, int, np.dtype[Any]]:
    scale, zero = (array_of(x).reshape(()) for x in node.inputs[1:])
    return float(scale), int(zero), zero.dtype


def op_of(value: Any) -> str:
    return getattr(value.producer(), "op_type", "")


def is_zero(value: Any) -> bool:
    """An optional input that is left out counts."""
    if value is not None and op_of(value) == "ConstantOfShape":
        filler = value.producer().attributes.get_tensor("value")
        return filler is None or not filler.numpy().any()
    return value is None or (is_constant(value) and not array_of(value).any())


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and ir.convenience.get_const_tensor(value) is not None


def array_of(value: Any) -> np.ndarray:
    return ir.convenience.get_const_tensor(value).numpy()  # type: ignore[union-attr]


def constants_in(graph: ir.Graph) -> set[Any]:
    """The values that no input changes, and `None` for an input that is left out."""
    found: set[Any] = {None, *graph.initializers.values()}
    for node in graph:
        if found.issuperset(node.inputs):
            found.update(node.outputs)
    return found


def activation_quantizers(graph: ir.Graph) -> list[ir.Node]:
    """Those with fixed scales."""
    constants = constants_in(graph)
    found = (x for x in graph if x.op_type == "QuantizeLinear" and x.inputs[0] not in constants)
    return [node for node in found if all(map(is_constant, node.inputs[1:]))]


def why_not_bytes(layer: ir.Node) -> str:
    """Integer kernels multiply 8-bit inputs by 8-bit weights that have a scale for each output."""
    weight: Any = layer.inputs[1].producer()  # type: ignore[union-attr]
    if weight.op_type != "DequantizeLinear":
        return "its weight is multiplied by a gain after it is dequantized"
    if weight.attributes.get_int("block_size", 0):
        return "its weight has scales in groups"
    if (bits := weight.inputs[0].dtype.bitwidth) != 8:
        return f"its weight is stored in {bits} bits"
    entering: Any = dequantizer_of(layer.inputs[0], KEEP_GRID)
    kind = entering and entering.inputs[-1].dtype
    return "its input has 16 bits" if kind and kind.bitwidth == 16 else ""


def insert_on_input(
    graph: ir.Graph, user: ir.Node, op: str, suffix: str, *operands: Any
) -> ir.Value:
    """Lead `user`'s first input through a new node, whose output is named after `user`'s.

    New names have the graph's size in them, as a proof tries a rewrite on a file that has it.
    """
    x: Any = user.inputs[0]
    y = ir.val(f"{user.outputs[0].name}.{len(graph)}{suffix}", x.dtype, x.shape)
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
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(np.asarray(values).astype(kind.numpy()), kind)
    value = ir.val(name, kind, values.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def copy_inputs(graph: ir.Graph, users: Iterable[ir.Node]) -> bool:
    listed = list(dict.fromkeys(users))
    for user in listed:
        insert_on_input(graph, user, "Max", HIDDEN, floor_for(graph, user.inputs[0]))
    return bool(listed)


def copy_outputs(graph: ir.Graph, sources: Iterable[ir.Node]) -> bool:
    listed = list(sources)
    for source in listed:
        insert_on_output(graph, source, "Max", floor_for(graph, source.outputs[0]))
    return bool(listed)


def floor_for(graph: ir.Graph, x: Any) -> ir.Value:
    """A copy is a `Max` with minus infinity, because OpenVINO sees through any plainer one."""
    return add_initializer(
        graph, f"{x.name}.floor", np.array(-np.inf), x.dtype or ir.DataType.FLOAT
    )
