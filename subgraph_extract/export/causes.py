"""The known reasons why a file differs from its source, each with its remedy."""

from __future__ import annotations

import onnx_ir as ir

from ..quantizers.grid import SAFE_PEAK, is_signed_symmetric, peak_integer
from ..support.devices import may_saturate
from . import probes, shields
from .layer_check import LayerCheck, Verdict

OTHER_WEIGHTS = "the file holds other weights or quantizers than this model: export it again"
_SATURATION = (
    "saturation: this processor has no VNNI, so its kernels overflow on 8-bit weights. Quantize "
    "them to 7 bits (NNCF's OverflowFix.ENABLE), or set onnxruntime's session.x64quantprecision=1"
)
_SIGNED = (
    "signed activations: without VNNI, the runtime's kernels for them lose bits or overflow. "
    "Export with signed=False, or --unsigned. If that is not enough, quantize them asymmetrically"
)
_MOVED = (
    "signed activations that are concatenated, pooled or moved before a convolution, which "
    "OpenVINO rounds to whole numbers: write the file with export_onnx"
)
_TRANSPOSED = (
    "a transpose beside a 1x1 convolution with integer weights, which OpenVINO takes for a change "
    "to channels last: write the file with export_onnx"
)
_ATTENTION = (
    "saturation: this processor has no VNNI, so the product of two 8-bit activations, as in "
    "attention, overflows. Leave those products unquantized"
)
_MERGED = (
    "merged quantizers: the runtime turns two Q/DQ pairs in a row into one. Remove one from the "
    "model, or set onnxruntime's session.disable_double_qdq_remover=1"
)
_FLOAT_WEIGHT = (
    "a float weight between quantizers, which the runtime quantizes by itself: quantize it in the "
    "model, or write the file with export_onnx"
)
_FUSED = (
    "the file is right, but the runtime's kernel computes something else: turn off its "
    "optimizations"
)
LOWERED = (
    "the file is right, but the runtime lowers its precision too far. Set OpenVINO's "
    "INFERENCE_PRECISION_HINT=f32 and DYNAMIC_QUANTIZATION_GROUP_SIZE=0, or onnxruntime's "
    "session.qdq_matmulnbits_accuracy_level=1"
)
ELSEWHERE = (
    "the layers are right, so the file differs between them: in an embedding, a norm or a "
    "quantizer. It may be from other weights: export it again"
)


def in_layer(check: LayerCheck, literal: Verdict | None, graph: ir.Graph, runtime: str) -> str:
    """`literal` is the verdict on what the file says, without a runtime's optimizations."""
    grid, input_grid = check.match.layer.grid, check.match.layer.input_grid
    saturates = grid is not None and may_saturate() and peak_integer(grid) > SAFE_PEAK
    if (literal is None and not saturates) or (literal is not None and not literal.ok):
        return OTHER_WEIGHTS
    if grid is None and check.grid is not None and input_grid is not None:
        return _FLOAT_WEIGHT
    if saturates:
        return _SATURATION
    signed = probes.has_signed_activations(graph)
    if input_grid is not None:
        signed |= is_signed_symmetric(input_grid)  # OpenVINO may make them so again.
    return _unshielded(graph, runtime) or (_SIGNED if signed and may_saturate() else _FUSED)


def between_layers(graph: ir.Graph, runtime: str, rounds: bool) -> str:
    """For a right file whose layers the runtime gets right, but not its outputs."""
    if probes.has_pairs_in_a_row(graph):
        return _MERGED
    if cause := _unshielded(graph, runtime):
        return cause
    if may_saturate() and probes.has_signed_activations(graph):
        return _SIGNED
    is_at_risk = may_saturate() and rounds and probes.multiplies_activations(graph)
    return _ATTENTION if is_at_risk else _FUSED


def _unshielded(graph: ir.Graph, runtime: str) -> str:
    if runtime != "openvino":
        return ""
    if any(shields.signed_moves(graph)):
        return _MOVED
    return _TRANSPOSED if any(shields.pointwise_transposes(graph)) else ""
