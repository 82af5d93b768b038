"""Says the same in the terms for which onnxruntime has an integer kernel."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from .onnx_fusing import integer_products, part_bias
from .onnx_graph import (
    SEEN_THROUGH,
    add_initializer,
    array_of,
    dequantizer_of,
    grid_of,
    is_constant,
    only_user,
    op_of,
    why_not_bytes,
)
from .weights import ACCUMULATOR

GATE_SLOPE = 6
"""A hardsigmoid is `(x + 3) / 6`, between 0 and 1."""


def add_for_hardsigmoids(graph: ir.Graph) -> bool:
    """The quantizer after the add saturates as the gate does, and its scale does the dividing."""
    gates = [node for node in graph if _is_quantized_hardsigmoid(node)]
    for gate in gates:
        quantizer: Any = only_user(gate)
        name, scale = gate.outputs[0].name, array_of(quantizer.inputs[1])
        wider = add_initializer(graph, f"{name}.scale", GATE_SLOPE * scale, ir.DataType.FLOAT)
        quantizer.replace_input_with(1, wider)
        three = _dequantized(graph, gate, f"{name}.three", np.uint8(1), np.float32(GATE_SLOPE / 2))
        gate.op_type = "Add"
        gate.attributes.clear()
        gate.resize_inputs(2)
        gate.replace_input_with(1, three)
    return bool(gates)


def _is_quantized_hardsigmoid(node: ir.Node) -> bool:
    if node.op_type != "HardSigmoid" or dequantizer_of(node.inputs[0], ()) is None:
        return False
    slope, offset = node.attributes.get_float("alpha", 0.2), node.attributes.get_float("beta", 0.5)
    user = only_user(node)
    if user is None or user.op_type != "QuantizeLinear" or array_of(user.inputs[1]).size > 1:
        return False
    scale, zero, kind = grid_of(user)
    saturates = kind == np.uint8 and zero == 0 and 255 * scale <= 1 + 1e-6
    return saturates and offset == 0.5 and abs(slope * GATE_SLOPE - 1) < 1e-6


def multiply_by_groups(graph: ir.Graph) -> bool:
    """A `MatMul` by 4-bit weights in groups becomes `MatMulNBits`. A `Gemm` stays float."""
    layers = [node for node in graph if node.op_type == "Gemm" and _has_packed_groups(node)]
    for weight in dict.fromkeys(layer.inputs[1].producer() for layer in layers):  # type: ignore[union-attr]
        _transpose(graph, weight)
    for layer in layers:
        part_bias(graph, layer, "Sum")  # With an `Add`, it would become a `Gemm` again.
        layer.op_type = "MatMul"
        layer.attributes.clear()
    return bool(layers)


def _has_packed_groups(layer: ir.Node) -> bool:
    if op_of(layer.inputs[1]) != "DequantizeLinear":
        return False
    weight: Any = layer.inputs[1].producer()  # type: ignore[union-attr]
    size, axis = weight.attributes.get_int("block_size", 0), weight.attributes.get_int("axis", 1)
    is_plain = all(_is_linear(reader, weight) for reader in weight.successors())
    is_packed = "4" in weight.metadata_props.values() and size in (16, 32, 64, 128, 256)
    return is_plain and is_packed and axis == 1


def _is_linear(reader: ir.Node, weight: ir.Node) -> bool:
    given = reader.attributes
    is_product = reader.op_type == "Gemm" and reader.inputs[1] is weight.outputs[0]
    return is_product and given.get_int("transB", 0) == 1 and not given.get_int("transA", 0)


def _transpose(graph: ir.Graph, weight: Any) -> None:
    y = weight.outputs[0]
    for position, x in enumerate(weight.inputs):
        name, values = f"{y.name}.transposed{position}", np.ascontiguousarray(array_of(x).T)
        weight.replace_input_with(position, add_initializer(graph, name, values, x.dtype))
    weight.attributes["axis"], y.shape = ir.AttrInt64("axis", 0), weight.inputs[0].shape


def round_biases(graph: ir.Graph) -> bool:
    """An integer matrix product that gives floats only takes a bias that is integers already.

    That spares a pass over all tokens. A layer without tokens keeps its exact bias.
    """
    changed = False
    for layer in [x for x in integer_products(graph) if any(map(is_constant, x.inputs[2:]))]:
        user, name = only_user(layer), f"{layer.outputs[0].name}.rounded_bias"
        if user is None or user.op_type != "Reshape" or why_not_bytes(layer):
            continue
        operands: Any = dequantizer_of(layer.inputs[0], SEEN_THROUGH), layer.inputs[1].producer()  # type: ignore[union-attr]
        scale = math.prod(array_of(x.inputs[1]) for x in operands)
        integers = np.round(array_of(layer.inputs[2]) / scale)
        if np.abs(integers).max() <= ACCUMULATOR:
            bias = _dequantized(graph, layer, name, integers.astype(np.int32), scale)
            layer.replace_input_with(2, bias)
            changed = True
    return changed


def _dequantized(graph: ir.Graph, user: ir.Node, name: str, integers: Any, scale: Any) -> ir.Value:
    kind = ir.DataType.from_numpy(integers.dtype)
    parts = {"integers": (integers, kind), "scale": (scale, ir.DataType.FLOAT)}
    parts["zero"] = np.zeros_like(scale), kind
    inputs = [add_initializer(graph, f"{name}.{key}", *x) for key, x in parts.items()]
    y = ir.val(name, ir.DataType.FLOAT, integers.shape)
    graph.insert_before(user, ir.node("DequantizeLinear", inputs, {"axis": 0}, outputs=[y]))
    return y


def fold_gains(graph: ir.Graph) -> bool:
    """A product with a constant for each channel goes into the weights of the norm before it."""
    before = len(graph)
    for norm in [x for x in graph if x.op_type in ("LayerNormalization", "Mul")]:
        products = [x for x in norm.successors() if x.op_type != "Shape"]
        if norm.graph is None or (gains := _common_gains(norm, products)) is None:
            continue
        for position, x in enumerate(norm.inputs):
            if x is not None and is_constant(x):
                name = f"{products[0].outputs[0].name}.folded{position}"
                folded = add_initializer(graph, name, array_of(x) * gains, ir.DataType.FLOAT)
                norm.replace_input_with(position, folded)
        for product in products:
            product.outputs[0].replace_all_uses_with(norm.outputs[0])
        graph.remove(products, safe=True)
    return len(graph) < before


def _common_gains(norm: ir.Node, readers: list[ir.Node]) -> np.ndarray | None:
    """If all readers multiply by them for a quantizer, and the norm's weights have their shape."""
    weights, *factors = (_vectors_of(node) for node in (norm, *readers))
    is_inner = not any(node.outputs[0].is_graph_output() for node in (norm, *readers))
    users = {user.op_type for node in readers for user in node.successors()} - {"Shape"}
    if not (weights and is_inner and all(factors) and users == {"QuantizeLinear"}):
        return None
    gains = factors[0][0].flatten()
    is_same = all(np.array_equal(x[0].flatten(), gains) for x in factors)
    fits = all(x.op_type == "Mul" and x.outputs[0].shape == norm.outputs[0].shape for x in readers)
    return gains if is_same and fits and all(x.shape == gains.shape for x in weights) else None


def _vectors_of(node: ir.Node) -> list[np.ndarray]:
    """All its inputs but one, if they are constant floats along the last axis."""
    given = list(filter(None, node.inputs))
    found = [array_of(x) for x in given if is_constant(x) and x.dtype == ir.DataType.FLOAT]
    return (
        found
        if len(found) == len(given) - 1 and all(x.shape[-1:] == (x.size,) for x in found)
        else []
    )
