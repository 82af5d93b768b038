"""Copies that keep onnxruntime's optimizer from patterns that it gets wrong."""

from __future__ import annotations

import onnx_ir as ir

from .onnx_editing import copy_inputs, insert_on_input, insert_on_output
from .onnx_patterns import (
    SEEN_THROUGH,
    activation_quantizers,
    array_of,
    dequantizer_of,
    grid_of,
    is_constant,
)


def hide_float_weights(graph: ir.Graph) -> bool:
    """onnxruntime would quantize a float weight between quantizers. Copying the input stops it."""
    layers = [node for node in graph if node.op_type in ("Conv", "ConvTranspose", "Gemm")]
    layers = [
        x for x in layers if is_constant(x.inputs[1]) and dequantizer_of(x.inputs[0], SEEN_THROUGH)
    ]
    for layer in layers:
        insert_on_input(graph, layer, "Sum", ".input")
    return bool(layers)


def hide_channel_scales(graph: ir.Graph) -> bool:
    """onnxruntime would fuse an activation's scales for each channel into kernels that take one."""
    quantizers = [x for x in activation_quantizers(graph) if array_of(x.inputs[1]).size > 1]
    for quantizer in quantizers:
        insert_on_input(graph, quantizer, "Sum", ".input")
        for dequantizer in quantizer.successors():
            insert_on_output(graph, dequantizer, "Sum")
    return bool(quantizers)


def hide_double_quantizers(graph: ir.Graph) -> bool:
    """onnxruntime would turn two pairs in a row into one, which rounds otherwise."""

    def follows_another(node: ir.Node) -> bool:
        before = dequantizer_of(node.inputs[0], SEEN_THROUGH)
        return before is not None and grid_of(before) != grid_of(node)

    single = (x for x in activation_quantizers(graph) if array_of(x.inputs[1]).size == 1)
    return copy_inputs(graph, filter(follows_another, single))
