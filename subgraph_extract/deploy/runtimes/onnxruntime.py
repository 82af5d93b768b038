"""onnxruntime on the CPU.

It fuses an operator whose inputs all come from `DequantizeLinear`, and whose output goes only to
`QuantizeLinear`, each with one scale: see its `core/optimizer/qdq_transformer`.
"""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ...ir.fusion import Fusion
from ...ir.ops import CONVOLUTIONS
from .. import known_bugs, onnx_fusing, onnx_kernels, onnx_rewrites
from ..onnx_graph import (
    SEEN_THROUGH,
    activation_quantizers,
    array_of,
    copy_inputs,
    dequantizer_of,
    grid_of,
    insert_on_input,
    insert_on_output,
    is_constant,
    op_of,
    why_not_bytes,
)
from ..onnx_tiling import tile_transposed
from ..runtime import KnownBug, Runtime
from ..session import Session

_INTEGER_OPS = {"QLinearConv", "QLinearConvTranspose", "ConvInteger", "QGemm", "QLinearMatMul"}
_INTEGER_OPS |= {"MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits"}
_MOVING_OPS = SEEN_THROUGH | {"Flatten", "Identity", "Expand", "Gather", "Resize", "Split", "Cast"}


class OnnxRuntime(Session):
    package = "onnxruntime"
    optimized = True

    def load(self) -> list[tuple[str, Any]]:
        options, settings = self.library.SessionOptions(), {}
        options.log_severity_level = 4
        if self.full_precision:
            settings["session.qdq_matmulnbits_accuracy_level"] = "1"
        if not self.optimized:
            options.graph_optimization_level = self.library.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_cpu_mem_arena = False
        if self.threads is not None:
            options.intra_op_num_threads = self.threads
            settings["session.force_spinning_stop"] = "1"
        if self.inspected or self.profiled:
            self._folder = tempfile.TemporaryDirectory()
            options.enable_profiling = self.profiled
            options.profile_file_prefix = str(Path(self._folder.name, "profile"))
        if self.inspected:
            options.optimized_model_filepath = str(Path(self._folder.name, "optimized.onnx"))
            settings["session.optimized_model_external_initializers_file_name"] = "data"
        for key, value in settings.items():
            options.add_session_config_entry(key, value)
        self._session = self.library.InferenceSession(self.path, options, ["CPUExecutionProvider"])
        types = {"float": "float32", "double": "float64"}
        kinds = [
            (x.name, x.type.removeprefix("tensor(").rstrip(")")) for x in self._session.get_inputs()
        ]
        return [(name, np.dtype(types.get(kind, kind))) for name, kind in kinds]

    def infer(self, feed: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        return self._session.run(None, feed)

    def integer_layers(self, layers: Collection[ir.Node]) -> set[ir.Node]:
        """A fused node keeps its layer's name with a suffix, or else at least its weight."""
        path = Path(self._folder.name, "optimized.onnx")
        nodes = onnx.load(path, load_external_data=False).graph.node
        fused = [node for node in nodes if node.op_type in _INTEGER_OPS]
        names = {re.sub(r"(_token_\d+)+$", "", node.name) for node in fused}
        weights = {x for node in fused if not names & {node.name} - {""} for x in node.input}
        return {x for x in layers if (x.name in names if x.name else _stored(x) in weights)}

    def costs(self) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for event in json.loads(Path(self._session.end_profiling()).read_bytes()):
            if event["cat"] == "Node" and event["name"].endswith("kernel_time"):
                totals[event["args"]["op_name"]] += event["dur"]
        return dict(totals)


class Unoptimized(OnnxRuntime):
    """Computes what the file says, operator by operator."""

    optimized = False


def _stored(layer: ir.Node) -> str | None:
    value: Any = layer.inputs[1]
    return value.producer().inputs[0].name if value.producer() else value.name


def why_float(layer: ir.Node) -> str:
    if layer.op_type == "ConvTranspose":
        return "onnxruntime has no integer kernel for such a transposed convolution"
    if reason := why_not_bytes(layer):
        return reason
    if dequantizer_of(layer.inputs[0], SEEN_THROUGH) is None:
        is_quantized = op_of(layer.inputs[0]) == "DequantizeLinear"
        return f"its input {'has a scale for each channel' if is_quantized else 'is not quantized'}"
    if layer.op_type == "Conv" and onnx_fusing.way_to_quantizer(layer, SEEN_THROUGH)[1] is None:
        users = {user.op_type for user in layer.successors()}
        return (
            f"no quantizer with one scale follows it, but {', '.join(sorted(users)) or 'the end'}"
        )
    return ""


def unsign_beside_moves(graph: ir.Graph) -> bool:
    """From opset 21, it cannot load a signed pair beside an operator that moves values."""

    def is_beside_a_move(node: ir.Node) -> bool:
        before = [x for x in node.predecessors() for x in (x, *x.predecessors()[:1])]
        after = [user for part in node.successors() for user in part.successors()]
        return any(other.op_type in _MOVING_OPS for other in (*before, *after))

    if graph.opset_imports.get("", 0) < 21:
        return False
    return onnx_rewrites.unsign(graph, list(filter(is_beside_a_move, graph)))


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


RUNTIME = Runtime(
    "onnxruntime",
    OnnxRuntime,
    Fusion(
        layers=frozenset({*CONVOLUTIONS, "linear"}),
        gives_integers=frozenset(CONVOLUTIONS),
        operators=frozenset({"add", "mul", "sigmoid", "hardsigmoid", "leaky_relu", "pool"}),
    ),
    why_float,
    passes=(
        known_bugs.CEIL_MODE,
        onnx_rewrites.gather_integers,
        onnx_rewrites.reorder_gelu,
        onnx_rewrites.drop_nan_guards,
        onnx_rewrites.pool_means,
        onnx_kernels.fold_gains,
        KnownBug(
            "merged quantizers, as the runtime turns two Q/DQ pairs in a row into one",
            hide_double_quantizers,
        ),
        onnx_fusing.repeat_quantizers,
        hide_channel_scales,
        KnownBug(
            "a float weight between quantizers, which the runtime quantizes by itself",
            hide_float_weights,
        ),
        onnx_fusing.add_biases_apart,
        unsign_beside_moves,
    ),
    own_passes=(
        onnx_kernels.add_for_hardsigmoids,
        onnx_kernels.multiply_by_groups,
        onnx_kernels.round_biases,
        tile_transposed,
        onnx_rewrites.sum_before_layer_norms,
    ),
    without_vnni=(known_bugs.SATURATION,),
)
