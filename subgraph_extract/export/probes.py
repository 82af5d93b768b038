"""Finds each layer in an ONNX file, and the values there that show its input and its output.

Where a value is quantized, the integers are read, because asking for floats in the middle of a
Q/DQ group would stop the runtime from fusing it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from ..graph.fake_quant import along
from ..matching.layers import Match
from .fusing import REPEATED, UNBIASED
from .passes import LAYER_OPS
from .patterns import only_user
from .qdq import LAYER

_FUSED_OPS = {"Relu", "Clip", "BatchNormalization", "Mul", "Add", "Reshape", "Cast", "Max", "Min"}
_KINDS = {"Conv": "conv", "ConvTranspose": "conv_transpose", "Gemm": "linear", "MatMul": "linear"}


class Reading(NamedTuple):
    """A value to ask the runtime for, and the node that says what its integers mean."""

    value: ir.Value
    quantizer: ir.Node | None = None

    def floats(self, found: Mapping[ir.Value, Tensor]) -> Tensor:
        x = found[self.value]
        if self.quantizer is None:
            return x
        scale, zero = (_constant(value) for value in [*self.quantizer.inputs, None][1:3])
        axis = self.quantizer.attributes.get_int("axis", 1) if scale.numel() > 1 else None
        return (x.float() - along(zero, axis, x)) * along(scale, axis, x)


class Located(NamedTuple):
    entering: Reading
    leaving: Reading


def locate(
    graph: ir.Graph, matches: Mapping[str, Match], quantized: Mapping[str, bool]
) -> dict[str, Located]:
    """By the names that `export_onnx` left, or else in order, by kind and size.

    Where a layer's output is `quantized` in the source, it is read after the file's quantizer.
    """
    constants = _constants(graph)
    nodes = [
        n
        for n in graph
        if n.op_type in LAYER_OPS and n.inputs[1] in constants and n.inputs[0] not in constants
    ]
    named = {node.metadata_props.get(LAYER): node for node in nodes}
    unnamed = [node for node in nodes if node.metadata_props.get(LAYER) not in matches]
    found = {}
    for name, match in matches.items():
        node = named.get(name) or next((x for x in unnamed if _could_be(x, match)), None)
        if node in unnamed:
            unnamed.remove(node)
        if node is not None and _could_be(node, match):
            found[name] = Located(_entering(node), _leaving(node, constants, quantized[name]))
    return found


def has_pairs_in_a_row(graph: ir.Graph) -> bool:
    """Two Q/DQ pairs on an activation, of one type, which onnxruntime merges."""
    quantizers: Any = [node for node in graph if node.op_type == "QuantizeLinear"]
    return any(
        first.op_type == "DequantizeLinear" and first.inputs[0].dtype == node.outputs[0].dtype
        for node in quantizers
        for first in node.predecessors()
    )


def has_signed_activations(graph: ir.Graph) -> bool:
    quantizers = (node for node in graph if node.op_type == "QuantizeLinear")
    return any(node.outputs[0].dtype == ir.DataType.INT8 for node in quantizers)


def multiplies_activations(graph: ir.Graph) -> bool:
    """As attention does."""
    constants = _constants(graph)
    return any(node.op_type == "MatMul" and constants.isdisjoint(node.inputs) for node in graph)


def _could_be(node: ir.Node, match: Match) -> bool:
    shape: Any = node.inputs[1].shape  # type: ignore[union-attr]
    same_size = (
        shape is None
        or not shape.is_static()
        or math.prod(shape) == math.prod(match.op.weight_shape)
    )
    return _KINDS[node.op_type] == match.node.kind.rstrip("123d") and same_size


def _constants(graph: ir.Graph) -> set[Any]:
    found: set[Any] = {None, *graph.initializers.values()}
    for node in graph:
        if found.issuperset(node.inputs):
            found.update(node.outputs)
    return found


def _entering(layer: ir.Node) -> Reading:
    value: Any = layer.inputs[0]
    source = value.producer()
    if layer.op_type == "Gemm" and source is not None and source.op_type == "Reshape":
        earlier = source.inputs[0].producer()  # Only the rows are laid out otherwise.
        if (
            earlier is not None
            and earlier.op_type == "DequantizeLinear"
            and _width(source.inputs[0]) == _width(value)
        ):
            source = earlier
    if source is not None and source.op_type == "DequantizeLinear":
        return Reading(source.inputs[0], source)
    return Reading(value)


def _width(value: ir.Value) -> Any:
    return value.shape[-1] if value.shape else object()


def _leaving(layer: ir.Node, constants: set[Any], quantized: bool) -> Reading:
    node = last = layer
    while user := only_user(node):
        if quantized and str(user.outputs[0].name).endswith(REPEATED):
            (node,) = user.successors()
            continue
        if quantized and user.op_type == "QuantizeLinear":
            return Reading(user.outputs[0], user)
        activations = [x for x in user.inputs if x not in constants]
        if user.op_type not in _FUSED_OPS or (len(activations) > 1 and user.op_type != "Reshape"):
            break
        lacks_bias = layer.op_type == "MatMul" or str(layer.outputs[0].name).endswith(UNBIASED)
        if node is layer and lacks_bias and user.op_type == "Add":
            last = user
        node = user
    return Reading(last.outputs[0])


def _constant(value: ir.Value | None) -> Tensor:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return torch.zeros(()) if tensor is None else torch.tensor(tensor.numpy().astype("float32"))
