"""OpenVINO on the CPU.

Its low-precision transformations run a layer in integers if its input and its weight are both
quantized. The layer may give floats, and takes its activation and the next quantizer with it.
"""

import functools
import threading
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...ir.fusion import ACTIVATION_PRODUCTS, Fusion, QuantizerSpec
from .. import known_bugs, onnx_fusing, onnx_rewrites
from .. import openvino_workarounds as workarounds
from ..onnx_graph import KEEP_GRID, dequantizer_of, op_of, why_not_bytes
from ..runtime import KnownBug, Runtime
from ..session import Session

_LAYERS = {"Convolution", "Deconvolution", "FullyConnected", "MatMul"}


class OpenVINO(Session):
    package, fixes_shapes = "openvino", True

    def load(self) -> list[tuple[str, Any]]:
        core, settings = _core(), dict[str, Any](PERF_COUNT=self.profiled)
        model = core.read_model(self.path)
        if self.full_precision:
            settings |= {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        if self.threads is not None:
            settings |= {"INFERENCE_NUM_THREADS": self.threads, "ENABLE_CPU_PINNING": False}
        if self.shapes:
            model.reshape({number: list(shape) for number, shape in enumerate(self.shapes)})
        self._compiled = core.compile_model(model, "CPU", settings)
        self._requests = threading.local()
        return [(x.any_name, x.element_type.to_dtype()) for x in self._compiled.inputs]

    def infer(self, feed: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        if not hasattr(self._requests, "own"):  # A request serves one thread at a time.
            self._requests.own = self._compiled.create_infer_request()
        self._requests.own.infer(feed, share_inputs=True, share_outputs=True)
        return [tensor.data.copy() for tensor in self._requests.own.output_tensors]

    def integer_layers(self, layers: Collection[ir.Node]) -> set[ir.Node]:
        """A fused node lists the names of its parts, or of the outputs that they give."""
        names = set()
        for node in self._compiled.get_runtime_model().get_ops():
            facts, kinds = node.get_rt_info(), (x.get_element_type() for x in node.inputs())
            is_packed = any(kind.bitwidth == 4 for kind in kinds)
            is_integer = is_packed or facts["runtimePrecision"].astype(str) in ("u8", "i8")
            if is_integer and facts["layerType"].astype(str) in _LAYERS:
                parts = facts["originalLayersNames"].astype(str).split(",")
                names |= {name for part in parts for name in (part, part.partition("/Without")[0])}
        return {x for x in layers if names & _names_of(x)}

    def costs(self) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for entry in self._requests.own.profiling_info:
            totals[entry.node_type] += entry.real_time.total_seconds()
        return dict(totals)


def _names_of(layer: ir.Node) -> set[str | None]:
    """A batch norm or a cast that is folded into a layer leaves only its own name."""
    parts = [layer, *(x for x in layer.successors() if x.op_type in ("BatchNormalization", "Cast"))]
    return {name for x in parts for name in (x.name, x.outputs[0].name) if name}


@functools.cache
def _core() -> Any:
    """One for the process, because each swaps the stack that signal handlers run on.

    Two that are freed out of order leave that stack unmapped, and Ctrl-C then crashes Python.
    """
    return OpenVINO.imported().Core()


def why_float(layer: ir.Node) -> str:
    if reason := why_not_bytes(layer):
        return reason
    if workarounds.has_unsigned_transposed_weight(layer):
        return "its weight is unsigned, which OpenVINO's transposed convolution gets wrong"
    if dequantizer_of(layer.inputs[0], KEEP_GRID):
        return ""
    if op_of(layer.inputs[0]) != "DequantizeLinear":
        return "its input is not quantized"
    is_grouped = layer.attributes.get_int("group", 1) > 1
    return "" if is_grouped else "its input has a scale for each channel"


_KEEPS = ACTIVATION_PRODUCTS | {"add", "mul", "pool", "interpolate", "mean", "sum"}

RUNTIME = Runtime(
    "openvino",
    OpenVINO,
    Fusion(depthwise_inputs=QuantizerSpec(0, 255, per_channel=True), keeps=_KEEPS),
    why_float,
    passes=(
        known_bugs.CEIL_MODE,
        onnx_rewrites.wrap_by_slices,
        onnx_rewrites.gather_integers,
        onnx_rewrites.drop_nan_guards,
        KnownBug(
            "a transposed convolution whose weight has one scale, and whose bias OpenVINO scales",
            onnx_rewrites.spread_transposed_scales,
        ),
        KnownBug(
            "a transposed convolution with unsigned weights, whose zero point OpenVINO ignores",
            workarounds.hide_unsigned_transposed,
        ),
        KnownBug(
            "a padded average of integers, which OpenVINO pads without regard to their zero point",
            workarounds.hide_padded_averages,
        ),
        KnownBug(
            "an average pool with no quantizer between it and a layer, which OpenVINO still rounds",
            workarounds.hide_unrounded_averages,
        ),
        KnownBug(
            "an average of a few channels, which OpenVINO mixes up with AVX2",
            workarounds.hide_narrow_averages,
        ),
        KnownBug("integers that are padded with another integer than 0", workarounds.hide_pads),
        KnownBug(
            "a gain or a quantizer after a reduction, which OpenVINO fuses wrongly",
            workarounds.hide_reductions,
        ),
        KnownBug(
            "a reduction of integers with three axes, which OpenVINO gets wrong in a batch",
            workarounds.hide_reduced_sequences,
        ),
        KnownBug("a sum of integers that have a zero point", workarounds.hide_sums),
        KnownBug(
            "16-bit quantizers, whose clipping OpenVINO drops", workarounds.clip_wide_quantizers
        ),
        KnownBug(
            "signed activations that are concatenated, pooled or moved before a convolution, "
            "which OpenVINO rounds to whole numbers",
            workarounds.hide_signed_moves,
        ),
        KnownBug(
            "a transpose beside a 1x1 convolution with integer weights, which OpenVINO takes for "
            "a change to channels last",
            workarounds.hide_pointwise_transposes,
        ),
        onnx_fusing.repeat_quantizers,
        KnownBug(
            "a convolution without a bias that several nodes read, which OpenVINO scales wrongly",
            onnx_fusing.give_biases,
        ),
        KnownBug(
            "a dynamic size that is also a convolution's, whose bias OpenVINO then loses",
            onnx_fusing.part_convolution_biases,
        ),
        KnownBug(
            "a batch's size that is read off the first convolution, whose bias OpenVINO then loses",
            workarounds.hide_first_convolutions,
        ),
    ),
    other_bugs=(
        KnownBug(
            "signed activations, for which OpenVINO's kernels lose bits or overflow",
            onnx_rewrites.unsign,
            "export with signed=False, or --unsigned",
        ),
    ),
    without_vnni=(
        known_bugs.SATURATION,
        KnownBug(
            "saturation, as attention's products of two 8-bit activations overflow without VNNI",
            workarounds.hide_products,
            known_bugs.FOR_ANY_PROCESSOR,
        ),
    ),
)
