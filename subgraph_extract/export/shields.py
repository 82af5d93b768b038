"""Copies that keep a runtime's optimizer from patterns that it gets wrong."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from .passes import SEEN_THROUGH, add_initializer, array_of, insert_on_input
from .patterns import KEEP_GRID, SHIELDED, dequantizer_of, is_constant, op_of

_POOLS = {"AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceMax"}
_KEEP_TYPE = KEEP_GRID | _POOLS | {"Gather", "Expand"}
"""OpenVINO hands integers through these."""
_FOLDED = {"Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization"}
_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def shield_float_weights(graph: ir.Graph) -> None:
    """onnxruntime would quantize a float weight between quantizers. Copying the input stops it."""
    for layer in [node for node in graph if node.op_type in ("Conv", "ConvTranspose", "Gemm")]:
        x, weight = layer.inputs[:2]
        if weight is not None and is_constant(weight) and dequantizer_of(x, SEEN_THROUGH):
            insert_on_input(graph, layer, "Sum", ".input")


def shield_from_openvino(graph: ir.Graph) -> None:
    """With a `Max` of minus infinity, because it sees through any plainer copy."""
    for user in dict.fromkeys([*signed_moves(graph), *pointwise_transposes(graph)]):
        x: Any = user.inputs[0]
        name = user.outputs[0].name
        floor = add_initializer(graph, f"{name}.floor", np.array(-np.inf), x.dtype)
        insert_on_input(graph, user, "Max", SHIELDED, floor)


def signed_moves(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes whose first input OpenVINO would round to whole numbers.

    In a graph with a `Concat`, it does so to signed values that are moved on their way from the
    quantizer to a convolution. It also moves a quantizer from after a `Concat` to before it.
    """
    if not any(node.op_type == "Concat" for node in graph):
        return
    for node in graph:
        if node.op_type == "Conv":
            if op_of(node.inputs[0]) in _KEEP_TYPE and _holds_signed(node.inputs[0]):
                yield node
        elif node.op_type == "QuantizeLinear" and _is_signed(node) and _is_joined(node.inputs[0]):
            yield node


def pointwise_transposes(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes whose first input OpenVINO would lay out wrongly.

    It turns a 1x1 convolution of floats by integers into a matrix product, and takes any
    `Transpose` beside it for the one to or from channels last.
    """
    for layer in filter(_is_pointwise_on_floats, graph):
        x: Any = layer.inputs[0]
        if _transposes_otherwise(x.producer(), _TO_CHANNELS_FIRST):
            yield layer
        yield from (y for y in _readers(layer) if _transposes_otherwise(y, _TO_CHANNELS_LAST))


def _readers(node: ir.Node) -> Iterator[ir.Node]:
    """Also those behind gains and biases, which OpenVINO folds into the layer."""
    for reader in node.successors():
        yield reader
        varying = [x for x in filter(None, reader.inputs) if not is_constant(x)]
        if reader.op_type in _FOLDED and len(varying) == 1:
            yield from _readers(reader)


def _holds_signed(value: Any) -> bool:
    node = value.producer()
    if op_of(value) == "DequantizeLinear":
        return _is_signed(node)
    return op_of(value) in _KEEP_TYPE and any(map(_holds_signed, filter(None, node.inputs)))


def _is_signed(quantizer: ir.Node) -> bool:
    zeros = filter(is_constant, filter(None, quantizer.inputs[2:]))
    return any(array_of(zero).dtype == np.int8 for zero in zeros)


def _is_joined(value: Any) -> bool:
    return op_of(value.producer().inputs[0] if op_of(value) == "Relu" else value) == "Concat"


def _is_pointwise_on_floats(node: ir.Node) -> bool:
    if node.op_type != "Conv":
        return False
    x: Any = node.inputs[0]
    weight: Any = node.inputs[1]
    while op_of(x) in SEEN_THROUGH:
        x = x.producer().inputs[0]
    is_pointwise = tuple(weight.shape or ())[2:] == (1, 1)
    return is_pointwise and weight.producer() is not None and op_of(x) != "DequantizeLinear"


def _transposes_otherwise(node: ir.Node | None, order: tuple[int, ...]) -> bool:
    if node is None or node.op_type != "Transpose":
        return False
    return tuple(node.attributes.get_ints("perm", ())) != order
