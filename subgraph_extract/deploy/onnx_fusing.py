"""Makes the runtimes run a layer in integers where that is exact.

They go by whether quantizers stand straight before and after the layer.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from .onnx_graph import (
    HIDDEN,
    KEEP_GRID,
    SEEN_THROUGH,
    add_initializer,
    array_of,
    dequantizer_of,
    grid_of,
    insert_on_input,
    insert_on_output,
    is_constant,
    is_zero,
    only_user,
    op_of,
)

REPEATED = ".repeated"
"""Ends the name of a repeated quantizer's integers."""
_FAINT = 1e-30


def repeat_quantizers(graph: ir.Graph) -> bool:
    """Beside a layer that a concatenation, a ReLU or the like parts from its quantizer.

    Rounding keeps the order of values, and does nothing the second time.
    """
    before = len(graph)
    for layer in [node for node in graph if node.op_type in ("Conv", "Gemm")]:
        x, weight = layer.inputs[:2]
        entering = dequantizer_of(x, KEEP_GRID | {HIDDEN})
        if entering is None or op_of(weight) != "DequantizeLinear":
            continue
        clips, leaving = way_to_quantizer(layer)
        if leaving is None and layer.op_type == "Conv":  # No integer kernel gives floats.
            continue
        if dequantizer_of(x, SEEN_THROUGH) is None:
            requantize_input(graph, layer, entering)
        if leaving is not None and any(_cuts(clip, leaving) for clip in clips):
            requantize_input(graph, clips[0], leaving)
            for clip in clips:
                _widen(graph, clip, array_of(leaving.inputs[1]))
    return len(graph) > before


def give_biases(graph: ir.Graph) -> bool:
    """Gives an integer layer that has no bias one that is too small to change any sum.

    Without one, OpenVINO cannot load a matrix product whose rows are then regrouped, and scales a
    convolution wrongly if a quantizer and another node read it. A bias of zeros it would drop.
    """
    layers = integer_products(graph) + _integer_convolutions(graph)
    layers = [x for x in layers if all(map(is_zero, x.inputs[2:]))]
    for layer in layers:
        y: Any = layer.outputs[0]
        faint = add_initializer(graph, f"{y.name}.bias", np.full(y.shape[1], _FAINT), y.dtype)
        layer.resize_inputs(3)
        layer.replace_input_with(2, faint)
    return bool(layers)


def past_faint_bias(layer: ir.Node) -> ir.Node:
    """The `Add` that has taken over what `give_biases` gave the layer, or else the layer."""
    user = only_user(layer)
    if user and user.op_type == "Add" and is_constant(user.inputs[1]):
        return user if (abs(array_of(user.inputs[1])) <= _FAINT).all() else layer
    return layer


def add_biases_apart(graph: ir.Graph) -> bool:
    """onnxruntime's integer matrix product takes no float bias if it gives floats."""
    layers = [x for x in integer_products(graph) if x.inputs[2:]]
    layers = [x for x in layers if is_zero(x.inputs[2]) or not way_to_quantizer(x, SEEN_THROUGH)[1]]
    layers = [x for x in layers if op_of(x.inputs[2]) != "DequantizeLinear"]
    for layer in layers:
        part_bias(graph, layer)
    return bool(layers)


def part_bias(graph: ir.Graph, layer: ir.Node, op: str = "Add") -> None:
    """Of a matrix product. It becomes a node of its own, unless it is zero."""
    if not all(map(is_zero, layer.inputs[2:])):
        insert_on_output(graph, layer, op, layer.inputs[2])
    layer.resize_inputs(2)


def part_convolution_biases(graph: ir.Graph) -> bool:
    """To add a convolution's bias, OpenVINO asks for its shape. It may then answer the graph's own
    questions about dynamic sizes from there, and loses the bias if it does.
    """
    if not any(node.op_type == "Shape" for node in graph):
        return False
    layers = [x for x in _integer_convolutions(graph) if any(map(is_constant, x.inputs[2:]))]
    layers = [x for x in layers if not all(isinstance(n, int) for n in _shape_of(x)[2:])]
    for layer in layers:
        y: Any = layer.outputs[0]
        values = array_of(layer.inputs[2]).reshape(1, -1, *[1] * (len(y.shape) - 2))
        insert_on_output(
            graph, layer, "Add", add_initializer(graph, f"{y.name}.b", values, y.dtype)
        )
        layer.resize_inputs(2)
    return bool(layers)


def _shape_of(node: ir.Node) -> list[Any]:
    return list(node.outputs[0].shape or ())


def _integer_convolutions(graph: ir.Graph) -> list[ir.Node]:
    return [x for x in graph if x.op_type in ("Conv", "ConvTranspose") and _has_integers(x)]


def integer_products(graph: ir.Graph) -> list[ir.Node]:
    layers = (x for x in graph if x.op_type == "Gemm" and _has_integers(x))
    return [layer for layer in layers if dequantizer_of(layer.inputs[0], SEEN_THROUGH)]


def _has_integers(layer: ir.Node) -> bool:
    return op_of(layer.inputs[1]) == "DequantizeLinear"


def way_to_quantizer(
    layer: ir.Node, across: Collection[str] = ()
) -> tuple[list[ir.Node], ir.Node | None]:
    """The clips and the like after a layer, and the per-tensor quantizer that they lead to."""
    passed, node = [], only_user(layer)
    while node and (node.op_type in across or _bounds(node)):
        passed.append(node)
        node = only_user(node)
    found = node and node.op_type == "QuantizeLinear" and not array_of(node.inputs[1]).ndim
    return passed, node if found else None


def _bounds(node: ir.Node) -> list[Any]:
    """Empty unless it is a ReLU, or a clip to constants."""
    given = [value for value in node.inputs[1:] if value is not None]
    if node.op_type == "Clip" and all(map(is_constant, given)):
        return [array_of(value) for value in given]
    return [0.0] if node.op_type == "Relu" else []


def _cuts(clip: ir.Node, quantizer: ir.Node) -> bool:
    """Whether it keeps the quantizer from some of its integers."""
    scale, zero, dtype = grid_of(quantizer)
    limits = np.iinfo(dtype)
    return any(limits.min < np.round(x / scale) + zero < limits.max for x in _bounds(clip))


def requantize_input(graph: ir.Graph, user: ir.Node, like: ir.Node) -> None:
    integers = insert_on_input(graph, user, "QuantizeLinear", REPEATED, *like.inputs[1:])
    insert_on_input(graph, user, "DequantizeLinear", ".rounded", *like.inputs[1:])
    integers.dtype = ir.DataType.from_numpy(grid_of(like)[2])


def _widen(graph: ir.Graph, clip: ir.Node, scale: np.ndarray) -> None:
    """OpenVINO clips integers, at bounds that it rounds inwards. A quarter step prevents that."""
    for position, margin in ((1, -0.25), (2, 0.25)):
        if position < len(clip.inputs) and (bound := clip.inputs[position]) is not None:
            value = (np.round(array_of(bound) / scale) + margin) * scale
            name = f"{clip.outputs[0].name}.{position}"
            clip.replace_input_with(
                position, add_initializer(graph, name, value, ir.DataType.FLOAT)
            )
