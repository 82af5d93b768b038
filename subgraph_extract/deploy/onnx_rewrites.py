"""Exact rewrites: the file computes the same, in a form that runtimes run faster or get right."""

from typing import Any

import numpy as np
import onnx_ir as ir

from .onnx_fusing import REPEATED, requantize_input
from .onnx_graph import (
    add_initializer,
    array_of,
    copy_inputs,
    dequantizer_of,
    insert_on_input,
    is_constant,
    only_user,
    op_of,
)

_END = 2**63 - 1


def gather_integers(graph: ir.Graph) -> bool:
    """Looks up an embedding's rows first, or the whole table is dequantized on every run."""
    gathers = [node for node in graph if _reads_integer_table(node)]
    for gather in gathers:
        _gather_first(graph, gather)
    return bool(gathers)


def _gather_first(graph: ir.Graph, gather: ir.Node) -> None:
    table, gain = _table_of(gather)
    y: Any = gather.outputs[0]
    indices = gather.inputs[1]

    def call(op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        graph.insert_before(gather, node := ir.node(op, inputs, attributes))
        return node.outputs[0]

    def for_rows(parameter: ir.Value, gain: Any = 1) -> ir.Value:
        values, name = array_of(parameter), f"{y.name}.{parameter.name}"
        is_column = values.ndim and table.attributes.get_int("axis", 1) == 0
        values = (values[:, None] if is_column else values) * gain
        stored = add_initializer(graph, name, values, ir.DataType.FLOAT)
        return call("Gather", stored, indices) if values.ndim == 2 and len(values) > 1 else stored

    integers, scale, zero = table.inputs
    rows = call("Cast", call("Gather", integers, indices), to=ir.DataType.FLOAT)
    rows = call("Sub", rows, for_rows(zero)) if array_of(zero).any() else rows
    rows = call("Mul", rows, for_rows(scale, gain))
    rows.name, rows.dtype, rows.shape = y.name, y.dtype, y.shape
    y.replace_all_uses_with(rows, replace_graph_outputs=True)
    graph.remove(gather, safe=True)


def _table_of(gather: ir.Node) -> tuple[Any, Any]:
    """The node that gives the table, and any signs that its scales could not hold."""
    node: Any = gather.inputs[0].producer()  # type: ignore[union-attr]
    if op_of(gather.inputs[0]) == "Mul" and is_constant(node.inputs[1]):
        return node.inputs[0].producer(), array_of(node.inputs[1])
    return node, 1


def _reads_integer_table(node: ir.Node) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 0:
        return False
    table, gain = _table_of(node)
    if table is None or table.op_type != "DequantizeLinear" or (np.abs(gain) != 1).any():
        return False
    if not all(map(is_constant, table.inputs)):
        return False
    is_bytes = table.inputs[0].dtype.bitwidth == 8 and "4" not in table.metadata_props.values()
    return is_bytes and len(table.inputs[0].shape) == 2 and "block_size" not in table.attributes


def reorder_gelu(graph: ir.Graph) -> bool:
    """Before opset 20 it is spelt `x * (0.5 * (1 + erf))`. onnxruntime fuses `x * (...) * 0.5`."""
    changed = False
    for erf in [node for node in graph if node.op_type == "Erf"]:
        plus = only_user(erf)
        half = plus and only_user(plus)
        product = half and only_user(half)
        if not (plus and half and product and half.op_type == product.op_type == "Mul"):
            continue
        factors = [x for x in half.inputs if x is not plus.outputs[0]]
        others = [x for x in product.inputs if x is not half.outputs[0]]
        if len(factors) == len(others) == 1 and _is_half(factors[0]):
            for node, inputs in (
                (half, (*others, *plus.outputs)),
                (product, (*half.outputs, *factors)),
            ):
                for position, value in enumerate(inputs):
                    node.replace_input_with(position, value)
            changed = True
    return changed


def sum_before_layer_norms(graph: ir.Graph) -> bool:
    """After an `Add`, onnxruntime fuses a layer norm into a kernel that is five times slower."""
    norms = (node for node in graph if node.op_type == "LayerNormalization")
    adds: list[Any] = [x.inputs[0].producer() for x in norms if op_of(x.inputs[0]) == "Add"]  # type: ignore[union-attr]
    for add in adds:
        add.op_type = "Sum"
    return bool(adds)


def drop_nan_guards(graph: ir.Graph) -> bool:
    """Torch's exporter clears the NaN of attention's empty rows. A finite mask makes none."""
    before = len(graph)
    for test in [x for x in graph if x.op_type == "IsNaN" and op_of(x.inputs[0]) == "Softmax"]:
        weights: Any = test.inputs[0]
        guard, masked = only_user(test), weights.producer().inputs[0]
        if guard is None or guard.op_type != "Where" or weights not in guard.inputs[2:]:
            continue
        if op_of(masked) == "Add" and _is_a_finite_mask(*masked.producer().inputs):
            guard.outputs[0].replace_all_uses_with(weights, replace_graph_outputs=True)
            graph.remove([guard, test], safe=True)
    return len(graph) < before


def _is_a_finite_mask(scores: Any, mask: Any) -> bool:
    """In float16, its sum with a score could still overflow."""
    if op_of(scores) != "MatMul" or op_of(mask) != "Where" or mask.dtype != ir.DataType.FLOAT:
        return False
    return all(
        is_constant(x) and np.isfinite(array_of(x)).all() for x in mask.producer().inputs[1:]
    )


def _is_half(value: Any) -> bool:
    return is_constant(value) and array_of(value).shape == () and array_of(value) == 0.5


def pad_pools_apart(graph: ir.Graph) -> bool:
    """Spells `ceil_mode` as padding at the end, wherever ONNX or a runtime reads it otherwise.

    Torch drops a window that starts in the padding, and does not count what `ceil_mode` adds.
    """
    changed = False
    for pool in [node for node in graph if node.op_type in ("AveragePool", "MaxPool")]:
        given = pool.attributes
        if not given.get_int("ceil_mode", 0) or max(given.get_ints("dilations", [1])) > 1:
            continue
        kernel = np.array(given.get_ints("kernel_shape"))
        pads = np.array(given.get_ints("pads", [0] * 2 * len(kernel))).reshape(2, -1)
        reach = pads[1] + given.get_ints("strides", [1]) - 1
        is_counted = given.get_int("count_include_pad", 0)
        if not is_counted and (reach < kernel).all():
            continue
        wanted = np.stack([pads[0], np.minimum(reach, kernel - 1)])
        if is_counted:
            given["count_include_pad"], wanted = ir.AttrInt64("count_include_pad", 0), wanted - pads
        if is_counted and pads.any():
            amounts = np.pad(pads, ((0, 0), (2, 0))).flatten()
            name = f"{pool.outputs[0].name}.pads"
            stored = add_initializer(graph, name, amounts, ir.DataType.INT64)
            insert_on_input(graph, pool, "Pad", ".padded", stored).shape = None
        given["pads"] = ir.AttrInt64s("pads", wanted.flatten().tolist())
        given["ceil_mode"], changed = ir.AttrInt64("ceil_mode", 0), True
    return changed


def spread_transposed_scales(graph: ir.Graph) -> bool:
    """Without VNNI, OpenVINO gets a transposed convolution's bias wrong if it has one scale.

    It would merge equal scales again, so the first channel's is made larger by a millionth.
    """
    layers = (x for x in graph if x.op_type == "ConvTranspose")
    weights: Any = dict.fromkeys(filter(None, (dequantizer_of(x.inputs[1], ()) for x in layers)))
    for weight in weights:
        integers, *parameters = weight.inputs
        scale, zero = (array_of(x).repeat(integers.shape[1]) for x in parameters)
        scale[0] *= 1 + 2**-20
        for position, values in ((1, scale), (2, zero)):
            name, kind = f"{weight.outputs[0].name}.spread{position}", weight.inputs[position].dtype
            weight.replace_input_with(position, add_initializer(graph, name, values, kind))
        weight.attributes["axis"] = ir.AttrInt64("axis", 1)
    return bool(weights)


def wrap_by_slices(graph: ir.Graph) -> bool:
    """OpenVINO does not know circular padding."""
    pads = [x for x in graph if x.op_type == "Pad" and x.attributes.get_string("mode") == "wrap"]
    pads = [x for x in pads if is_constant(x.inputs[1]) and not any(x.inputs[3:])]
    pads = [x for x in pads if array_of(x.inputs[1]).any()]
    for pad in pads:
        x: Any = pad.inputs[0]
        for axis, (before, after) in enumerate(array_of(pad.inputs[1]).reshape(2, -1).T):
            spans = [(-before, _END)] * bool(before > 0)
            spans += [(max(-before, 0), after if after < 0 else _END)]
            spans += [(0, after)] * bool(after > 0)
            if before or after:
                parts = [_sliced(graph, pad, x, axis, *span) for span in spans]
                graph.insert_before(pad, joined := ir.node("Concat", parts, {"axis": axis}))
                x = joined.outputs[0]
        y = pad.outputs[0]
        if entering := dequantizer_of(pad.inputs[0], ()):  # It loses sight of the integers.
            pad.replace_input_with(0, x)
            x.dtype, x.shape = y.dtype, y.shape
            requantize_input(graph, pad, entering)
            x = pad.inputs[0]
            copy_inputs(graph, [x.producer().inputs[0].producer()])
        x.name, x.dtype, x.shape = y.name, y.dtype, y.shape
        y.replace_all_uses_with(x, replace_graph_outputs=True)
        graph.remove(pad, safe=True)
    return bool(pads)


def _sliced(graph: ir.Graph, before: ir.Node, x: Any, axis: int, start: int, stop: int) -> ir.Value:
    if (start, stop) == (0, _END):
        return x
    bounds = [ir.node("Constant", [], {"value_ints": [int(n)]}) for n in (start, stop, axis)]
    part = ir.node("Slice", [x, *(bound.outputs[0] for bound in bounds)])
    graph.insert_before(before, [*bounds, part])
    return part.outputs[0]


def pool_means(graph: ir.Graph) -> bool:
    """onnxruntime has an integer kernel for a global pool, and none for the same as a mean."""
    means = [node for node in graph if _is_quantized_mean_of_image(node)]
    for mean in means:
        mean.op_type, keeps_axes = "GlobalAveragePool", mean.attributes.get_int("keepdims", 1)
        mean.resize_inputs(1)
        mean.attributes.clear()
        if not keeps_axes:  # Its integers are flattened instead.
            quantizer: Any = only_user(mean)
            integers = quantizer.outputs[0]
            flat = ir.val(f"{integers.name}.flat", integers.dtype, integers.shape)
            again = [ir.node("DequantizeLinear", [integers, *quantizer.inputs[1:]])]
            again.append(ir.node("Flatten", again[0].outputs))
            inputs = [*again[1].outputs, *quantizer.inputs[1:]]
            again.append(ir.node("QuantizeLinear", inputs, outputs=[flat]))
            for user, position in list(integers.uses()):
                if user is not again[0]:
                    user.replace_input_with(position, flat)
            graph.insert_after(quantizer, again)
            mean.outputs[0].shape = integers.shape = None
            integers.name += REPEATED
    return bool(means)


def _is_quantized_mean_of_image(node: ir.Node) -> bool:
    if node.op_type != "ReduceMean" or not node.inputs[1:] or not is_constant(node.inputs[1]):
        return False
    x: Any = node.inputs[0]
    is_image = len(x.shape or ()) == 4 and set(array_of(node.inputs[1]) % 4) == {2, 3}
    user = only_user(node)
    is_quantized = user and user.op_type == "QuantizeLinear" and array_of(user.inputs[1]).size == 1
    return bool(is_image and is_quantized and dequantizer_of(x, ()))


def unsign(graph: ir.Graph, quantizers: list[ir.Node] | None = None) -> bool:
    """Gives signed activations, or just these, an unsigned type and a zero point of 128."""
    found = list(filter(is_signed_quantizer, graph if quantizers is None else quantizers))
    for node in found:
        zero = array_of(node.inputs[2]).astype(np.int16) + 128
        shifted = add_initializer(graph, f"{node.outputs[0].name}.zero", zero, ir.DataType.UINT8)
        node.outputs[0].dtype = ir.DataType.UINT8
        for part in (node, *node.successors()):
            part.replace_input_with(2, shifted)
    return bool(found)


def is_signed_quantizer(node: ir.Node) -> bool:
    zero = node.inputs[2] if node.op_type == "QuantizeLinear" and node.inputs[2:] else None
    return zero is not None and zero.dtype == ir.DataType.INT8 and not is_constant(node.inputs[0])
