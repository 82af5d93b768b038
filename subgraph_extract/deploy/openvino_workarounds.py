"""Copies that keep OpenVINO's optimizer from patterns that it gets wrong."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from .onnx_graph import (
    KEEP_GRID,
    LAYER_OPS,
    SEEN_THROUGH,
    activation_quantizers,
    add_initializer,
    array_of,
    constants_in,
    copy_inputs,
    copy_outputs,
    dequantizer_of,
    insert_on_input,
    is_constant,
    is_zero,
    op_of,
)

_POOLS = {"AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceMax"}
_REDUCTIONS = {"GlobalAveragePool", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"}
_KEEP_TYPE = KEEP_GRID | _POOLS | {"Gather", "Expand"}
"""OpenVINO hands integers through these."""
_FOLDED = {"Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization"}
_LEAST_POOLED_CHANNELS = 8
_FLOATS = {ir.DataType.FLOAT, ir.DataType.FLOAT16}
_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def hide_padded_averages(graph: ir.Graph) -> bool:
    """OpenVINO pads the integers with 0, whatever their zero point."""

    def is_at_risk(pool: ir.Node) -> bool:
        given = pool.attributes
        is_padded = given.get_int("count_include_pad", 0) and any(given.get_ints("pads", ()))
        is_padded = is_padded or op_of(pool.inputs[0]) == "Pad"  # It joins that to the pool.
        return bool(is_padded) and _is_shifted(pool)

    return copy_inputs(graph, filter(is_at_risk, _averages_of_integers(graph)))


def hide_narrow_averages(graph: ir.Graph) -> bool:
    """With AVX2 alone, OpenVINO's integer kernel mixes up the averages of a few channels."""

    def is_narrow(pool: ir.Node) -> bool:
        shape: Any = pool.outputs[0].shape
        return bool(shape) and shape[1] in range(_LEAST_POOLED_CHANNELS)

    return copy_inputs(graph, filter(is_narrow, _averages_of_integers(graph)))


def hide_pads(graph: ir.Graph) -> bool:
    """OpenVINO pads integers wrongly, or fails to, unless the filler is the integer 0.

    Zeros before a convolution it joins to that.
    """

    def is_at_risk(pad: ir.Node) -> bool:
        if pad.attributes.get_string("mode", "constant") != "constant":
            return False
        is_joined = all(reader.op_type == "Conv" for reader in pad.successors())
        is_safe = all(map(is_zero, pad.inputs[2:3])) and (is_joined or not _is_shifted(pad))
        return not is_safe and _holds_integers(pad.inputs[0])

    return copy_inputs(graph, (x for x in graph if x.op_type == "Pad" and is_at_risk(x)))


def hide_unrounded_averages(graph: ir.Graph) -> bool:
    """OpenVINO rounds an average of integers to bytes if a layer reads it, quantizer or not."""

    def feeds_a_layer(node: ir.Node) -> bool:
        passing = (x for x in node.successors() if x.op_type in _KEEP_TYPE | _FOLDED | {"Clip"})
        is_read = any(x.op_type in LAYER_OPS for x in node.successors())
        return is_read or any(map(feeds_a_layer, passing))

    return copy_inputs(graph, filter(feeds_a_layer, _averages_of_integers(graph)))


def hide_unsigned_transposed(graph: ir.Graph) -> bool:
    layers = filter(has_unsigned_transposed_weight, graph)
    return copy_inputs(graph, (x for x in layers if _holds_integers(x.inputs[0])))


def has_unsigned_transposed_weight(layer: ir.Node) -> bool:
    """OpenVINO's integer kernel for a transposed convolution ignores the weight's zero point."""
    if layer.op_type != "ConvTranspose" or op_of(layer.inputs[1]) != "DequantizeLinear":
        return False
    weight: Any = layer.inputs[1].producer()  # type: ignore[union-attr]
    return weight.inputs[0].dtype == ir.DataType.UINT8 or not all(map(is_zero, weight.inputs[2:]))


def hide_reductions(graph: ir.Graph) -> bool:
    """OpenVINO fuses what follows a reduction into it, and may get that wrong.

    Once an axis is dropped, it applies gains along another. After a maximum, it drops a zero point.
    With three axes, a gain or a quantizer is only right for the first sample.
    """

    def is_at_risk(node: ir.Node) -> bool:
        readers = [x for x in node.successors() if x.op_type not in LAYER_OPS]
        if node.op_type in ("ReduceMax", "ReduceMin"):
            return bool(readers)
        if _may_have_three_axes(node.inputs[0]) and _is_scaled_next(node):
            return True
        scales = (x.inputs[1] if x.op_type == "QuantizeLinear" else None for x in readers)
        is_plain = all(is_constant(scale) and array_of(scale).size == 1 for scale in scales)
        return not is_plain and node.attributes.get_int("keepdims", 1) == 0

    reductions = (x for x in graph if x.op_type.startswith(("Reduce", "GlobalAverage")))
    found = (x for x in reductions if x.outputs[0].dtype in _FLOATS and is_at_risk(x))
    return copy_outputs(graph, found)


def hide_reduced_sequences(graph: ir.Graph) -> bool:
    """OpenVINO moves the scale of integers, or of a layer of them, past a reduction and fuses it.

    With three axes, that kernel is only right for the first sample.
    """

    found = (x for x in graph if x.op_type in _REDUCTIONS and _may_have_three_axes(x.inputs[0]))
    return copy_inputs(graph, (x for x in found if _holds_integers(x.inputs[0], LAYER_OPS)))


def hide_sums(graph: ir.Graph) -> bool:
    """OpenVINO gets a sum of integers wrong if they have a zero point."""
    sums = (x for x in graph if x.op_type == "ReduceSum" and _holds_integers(x.inputs[0]))
    return copy_inputs(graph, filter(_is_shifted, sums))


def hide_first_convolutions(graph: ir.Graph) -> bool:
    """OpenVINO reads a dynamic batch's size off the first convolution that has a bias. If a
    quantizer follows that, it then loses the bias.
    """
    if not (any(x.op_type == "Shape" for x in graph) and activation_quantizers(graph)):
        return False
    first, downstream = [], set[ir.Node]()
    for node in graph:
        if not downstream.isdisjoint(node.predecessors()):
            downstream.add(node)
        elif node.op_type in ("Conv", "ConvTranspose") and any(node.inputs[2:]):
            first.append(node)
            downstream.add(node)
    return copy_outputs(graph, first)


def hide_products(graph: ir.Graph) -> bool:
    """Keeps the products of two quantized activations in float."""
    constants = constants_in(graph)
    products = [x for x in graph if x.op_type == "MatMul" and constants.isdisjoint(x.inputs)]
    products = [x for x in products if all(map(_holds_integers, x.inputs))]
    return copy_inputs(graph, products)


def clip_wide_quantizers(graph: ir.Graph) -> bool:
    """OpenVINO drops a 16-bit pair, and its clipping with it. So that is also said apart."""
    wide = [
        node
        for node in graph
        if node.op_type == "QuantizeLinear" and all(map(is_constant, node.inputs[1:]))
        if node.inputs[2:] and array_of(node.inputs[2]).itemsize == 2
    ]
    for node in wide:
        x: Any = node.inputs[0]
        scale, zero = map(array_of, node.inputs[1:])
        if scale.ndim:
            trailing = len(x.shape) - 1 - node.attributes.get_int("axis", 1) % len(x.shape)
            scale, zero = (t.reshape(-1, *[1] * trailing) for t in (scale, zero))
        for op, end in (("Max", np.iinfo(zero.dtype).min), ("Min", np.iinfo(zero.dtype).max)):
            bound, name = np.asarray((end - zero.astype(int)) * scale), node.outputs[0].name
            stored = add_initializer(graph, f"{name}.{op}", bound, x.dtype)
            insert_on_input(graph, node, op, ".clipped", stored)
    return bool(wide)


def hide_signed_moves(graph: ir.Graph) -> bool:
    """In a graph with a `Concat`, OpenVINO rounds signed values to whole numbers if they are moved
    between their quantizer and a convolution. It also moves a quantizer to before a `Concat`.
    """

    def is_at_risk(node: ir.Node) -> bool:
        if node.op_type == "Conv":
            return op_of(node.inputs[0]) in _KEEP_TYPE and _holds_signed(node.inputs[0])
        return node.op_type == "QuantizeLinear" and _is_signed(node) and _is_joined(node.inputs[0])

    has_concat = any(node.op_type == "Concat" for node in graph)
    return has_concat and copy_inputs(graph, filter(is_at_risk, graph))


def hide_pointwise_transposes(graph: ir.Graph) -> bool:
    """OpenVINO turns a 1x1 convolution of floats by integers into a matrix product, and takes any
    `Transpose` beside it for the one to or from channels last.
    """
    found = []
    for layer in filter(_is_pointwise_on_floats, graph):
        x: Any = layer.inputs[0]
        found += [layer] * _transposes_otherwise(x.producer(), _TO_CHANNELS_FIRST)
        found += [y for y in _readers(layer) if _transposes_otherwise(y, _TO_CHANNELS_LAST)]
    return copy_inputs(graph, found)


def _readers(node: ir.Node) -> Iterator[ir.Node]:
    """Also those behind gains and biases, which OpenVINO folds into the layer."""
    for reader in node.successors():
        yield reader
        varying = [x for x in filter(None, reader.inputs) if not is_constant(x)]
        if reader.op_type in _FOLDED and len(varying) == 1:
            yield from _readers(reader)


def _may_have_three_axes(value: Any) -> bool:
    return value.shape is None or len(value.shape) == 3


def _is_scaled_next(node: ir.Node) -> bool:
    """By a quantizer or by each channel's own constant, before any other activation joins it."""
    for reader in node.successors():
        constants = [array_of(x) for x in reader.inputs if is_constant(x)]
        if reader.op_type in LAYER_OPS or sum(map(bool, reader.inputs)) > len(constants) + 1:
            continue
        is_gain = reader.op_type in _FOLDED | {"PRelu"} and any(x.size > 1 for x in constants)
        if is_gain or reader.op_type == "QuantizeLinear" or _is_scaled_next(reader):
            return True
    return False


def _averages_of_integers(graph: ir.Graph) -> list[ir.Node]:
    return [x for x in graph if x.op_type == "AveragePool" and _holds_integers(x.inputs[0])]


def _holds_integers(value: Any, across: Collection[str] = ()) -> bool:
    """Also behind a gain, which OpenVINO moves past the next layer, or behind one of `across`."""
    if op_of(value) in across:
        return _holds_integers(value.producer().inputs[0])
    if op_of(value) in _KEEP_TYPE | _FOLDED | {"Cast", "Clip"}:
        return any(_holds_integers(x, across) for x in _operands(value.producer()))
    return op_of(value) == "DequantizeLinear"


def _is_shifted(node: ir.Node) -> bool:
    """Whether its input may have a zero point."""
    entering = dequantizer_of(node.inputs[0], KEEP_GRID)
    return entering is None or not all(map(is_zero, entering.inputs[2:]))


def _operands(node: ir.Node) -> list[ir.Value]:
    """The inputs whose values it passes on."""
    given = node.inputs if node.op_type in _FOLDED | {"Concat"} else node.inputs[:1]
    return list(filter(None, given))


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
