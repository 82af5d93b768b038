"""A transposed convolution whose kernel is its stride, as a 1 x 1 convolution and a shuffle.

onnxruntime has an integer kernel only for the latter. The shuffle is written with channels last,
as that kernel has them. `DepthToSpace` would cost two changes of layout, and gain nothing.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from .onnx_fusing import REPEATED, way_to_quantizer
from .onnx_graph import (
    KEEP_GRID,
    add_initializer,
    array_of,
    dequantizer_of,
    insert_on_output,
    is_constant,
    op_of,
)
from .qdq import BITS


def tile_transposed(graph: ir.Graph) -> bool:
    layers = [x for x in graph if x.op_type == "ConvTranspose" and _tiles(x) and _takes_bytes(x)]
    fused = {x: leaving for x in layers if (leaving := way_to_quantizer(x)[1])}
    for layer, quantizer in fused.items():
        _, channels, height, width = layer.inputs[1].shape.numpy()  # type: ignore[union-attr]
        _make_pointwise(graph, layer, height * width)
        _shuffle(graph, layer, quantizer, channels, height, width)
    return bool(fused)


def _tiles(layer: ir.Node) -> bool:
    given, kernel = layer.attributes, tuple(layer.inputs[1].shape or ())[2:]  # type: ignore[union-attr]
    is_padded = any((*given.get_ints("pads", ()), *given.get_ints("output_padding", ())))
    is_plain = given.get_int("group", 1) == max(given.get_ints("dilations", [1])) == 1
    strides = tuple(given.get_ints("strides", [1, 1]))
    return len(kernel) == 2 and kernel == strides and is_plain and not is_padded


def _takes_bytes(layer: ir.Node) -> bool:
    weight: Any = layer.inputs[1].producer()  # type: ignore[union-attr]
    if op_of(layer.inputs[1]) != "DequantizeLinear" or weight.metadata_props.get(BITS) != "8":
        return False
    scale = array_of(weight.inputs[1])
    is_per_output = not scale.ndim or (scale.ndim, weight.attributes.get_int("axis", 1)) == (1, 1)
    has_constants = all(map(is_constant, layer.inputs[2:]))
    return is_per_output and has_constants and bool(dequantizer_of(layer.inputs[0], KEEP_GRID))


def _make_pointwise(graph: ir.Graph, layer: Any, taps: int) -> None:
    """Its outputs then run over the kernel's rows, its columns, and last the channels."""
    old, name = layer.inputs[1].producer(), f"{layer.outputs[0].name}.tiled"

    def repeated(x: Any, key: str) -> ir.Value:
        values = np.tile(array_of(x), taps) if array_of(x).ndim else array_of(x)
        return add_initializer(graph, f"{name}.{key}", values, x.dtype)

    integers = (
        array_of(old.inputs[0]).transpose(2, 3, 1, 0).reshape(-1, old.inputs[0].shape[0], 1, 1)
    )
    inputs = [add_initializer(graph, f"{name}.integers", integers, old.inputs[0].dtype)]
    inputs += [repeated(old.inputs[1], "scale"), repeated(old.inputs[2], "zero")]
    weight = ir.val(name, ir.DataType.FLOAT, integers.shape)
    new = ir.node(old.op_type, inputs, {"axis": 0}, outputs=[weight], metadata_props={BITS: "8"})
    graph.insert_before(layer, new)
    for position, value in enumerate([weight, *(repeated(x, "bias") for x in layer.inputs[2:])], 1):
        layer.replace_input_with(position, value)
    layer.op_type = "Conv"
    layer.attributes.clear()


def _shuffle(
    graph: ir.Graph, layer: ir.Node, quantizer: ir.Node, channels: int, height: int, width: int
) -> None:
    """Of the integers that the layer's quantizer would give. That follows, and changes none."""
    y, grid = layer.outputs[0], quantizer.inputs[1:]
    last = insert_on_output(graph, layer, "DequantizeLinear", *grid)

    def call(op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        graph.insert_before(last, node := ir.node(op, inputs, attributes))
        return node.outputs[0]

    def sizes(*values: int) -> ir.Value:
        return call("Constant", value_ints=list(values))

    integers = call("QuantizeLinear", y, *grid)
    y.shape, integers.name, integers.type = None, f"{y.name}{REPEATED}", quantizer.outputs[0].type
    pixels = call("Transpose", integers, perm=[0, 2, 3, 1])
    shape = call("Mul", call("Shape", pixels), sizes(1, height, width, 0))
    tiles = call("Reshape", pixels, sizes(0, 0, 0, height, width * channels))
    rows = call("Transpose", tiles, perm=[0, 1, 3, 2, 4])
    image = call("Reshape", rows, call("Add", shape, sizes(0, 0, 0, channels)))
    last.replace_input_with(0, call("Transpose", image, perm=[0, 3, 1, 2]))
