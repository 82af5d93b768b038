"""Lets a layer run in integers although a ReLU or a clip comes before its output's quantizer.

onnxruntime only fuses across one that changes nothing. So the quantizer also goes straight after
the layer. Rounding keeps the order of values and does nothing twice, so the result is the same.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from .passes import add_initializer, array_of

REPEATED = "subgraph_extract.repeated"
"""Marks a quantizer that only repeats a later one."""


def quantize_before_clips(model: ir.Model) -> None:
    graph = model.graph
    for layer in [node for node in graph if _takes_integers(node)]:
        clips, node = [], only_user(layer)
        while node and _bounds(node):
            clips.append(node)
            node = only_user(node)
        if node and node.op_type == "QuantizeLinear" and any(_cuts(x, node) for x in clips):
            _repeat(graph, layer, clips, node)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)


def only_user(node: ir.Node) -> ir.Node | None:
    users = node.successors()
    return users[0] if len(users) == 1 and not node.outputs[0].is_graph_output() else None


def _repeat(graph: ir.Graph, layer: ir.Node, clips: list[ir.Node], quantizer: ir.Node) -> None:
    grid, name = quantizer.inputs[1:], layer.outputs[0].name
    quantize = ir.node("QuantizeLinear", [layer.outputs[0], *grid], metadata_props={REPEATED: "1"})
    dequantize = ir.node("DequantizeLinear", [quantize.outputs[0], *grid])
    quantize.outputs[0].name, dequantize.outputs[0].name = f"{name}.integers", f"{name}.rounded"
    graph.insert_after(layer, [quantize, dequantize])
    clips[0].replace_input_with(0, dequantize.outputs[0])
    for clip in clips:
        _widen(graph, clip, array_of(grid[0]))


def _widen(graph: ir.Graph, clip: ir.Node, scale: np.ndarray) -> None:
    """OpenVINO clips integers, at bounds that it rounds inwards. A quarter step prevents that."""
    for position, (bound, margin) in enumerate(
        zip(clip.inputs[1:], (-0.25, 0.25), strict=False), 1
    ):
        if bound is not None:
            value = (np.round(array_of(bound) / scale) + margin) * scale
            name = f"{clip.outputs[0].name}.{position}"
            clip.replace_input_with(
                position, add_initializer(graph, name, value, ir.DataType.FLOAT)
            )


def _takes_integers(node: ir.Node) -> bool:
    sources = [value and value.producer() for value in node.inputs[:2]]
    dequantized = all(source and source.op_type == "DequantizeLinear" for source in sources)
    return node.op_type in ("Conv", "Gemm") and dequantized


def _bounds(node: ir.Node) -> list[Any]:
    """Empty unless it is a ReLU, or a clip to constants."""
    given = [value for value in node.inputs[1:] if value is not None]
    if node.op_type == "Clip" and all(value.is_initializer() for value in given):
        return [array_of(value) for value in given]
    return [0.0] if node.op_type == "Relu" else []


def _cuts(clip: ir.Node, quantizer: ir.Node) -> bool:
    """Whether it keeps a quantizer with one scale from some of its integers."""
    scale, zero = map(array_of, quantizer.inputs[1:])
    limits = np.iinfo(zero.dtype)
    return not scale.ndim and any(
        limits.min < np.round(bound / scale) + zero < limits.max for bound in _bounds(clip)
    )
