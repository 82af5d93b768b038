"""OpenVINO on the CPU.

Its low-precision transformations run a layer in integers if its input and its weight are both
quantized. The layer may give floats, and takes its activation and the next quantizer with it.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .common import fusing, processors, rewrites, traps
from .common import openvino_shields as shields
from .common.patterns import KEEP_GRID, dequantizer_of, op_of, why_not_bytes
from .common.runtime import Fusion, Runtime, Trap
from .common.session import Session

_LAYERS = {"Convolution", "Deconvolution", "FullyConnected", "MatMul"}


class OpenVINO(Session):
    package, fixes_shapes = "openvino", True

    def load(self) -> list[tuple[str, Any]]:
        core, settings = _core(), {**self.settings, "PERF_COUNT": self.profiled}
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
        for facts in (node.get_rt_info() for node in self._compiled.get_runtime_model().get_ops()):
            is_integer = facts["runtimePrecision"].astype(str) in ("u8", "i8")
            if is_integer and facts["layerType"].astype(str) in _LAYERS:
                parts = facts["originalLayersNames"].astype(str).split(",")
                names |= {name for part in parts for name in (part, part.partition("/Without")[0])}
        return {x for x in layers if names & {x.name, x.outputs[0].name} - {"", None}}

    def costs(self) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for entry in self._requests.own.profiling_info:
            totals[entry.node_type] += entry.real_time.total_seconds()
        return dict(totals)


@functools.cache
def _core() -> Any:
    """One for the process, because each swaps the stack that signal handlers run on.

    Two that are freed out of order leave that stack unmapped, and Ctrl-C then crashes Python.
    """
    return OpenVINO.imported().Core()


def why_float(layer: ir.Node) -> str:
    if reason := why_not_bytes(layer):
        return reason
    if shields.has_unsigned_transposed_weight(layer):
        return "its weight is unsigned, which OpenVINO's transposed convolution gets wrong"
    if dequantizer_of(layer.inputs[0], KEEP_GRID):
        return ""
    if op_of(layer.inputs[0]) != "DequantizeLinear":
        return "its input is not quantized"
    is_grouped = layer.attributes.get_int("group", 1) > 1
    return "" if is_grouped else "its input has a scale for each channel"


RUNTIME = Runtime(
    "openvino",
    OpenVINO,
    signed=False,
    passes=(
        rewrites.pad_pools_apart,
        rewrites.wrap_by_slices,
        rewrites.gather_integers,
        rewrites.spread_transposed_scales,
        shields.shield_unsigned_transposed,
        shields.shield_padded_averages,
        shields.shield_unrounded_averages,
        shields.shield_narrow_averages,
        shields.shield_pads,
        shields.shield_reductions,
        shields.shield_wide_quantizers,
        shields.shield_signed_moves,
        shields.shield_pointwise_transposes,
        fusing.repeat_quantizers,
        fusing.give_biases,
        fusing.part_convolution_biases,
    ),
    why_float=why_float,
    fusion=Fusion(
        keeps=frozenset(
            {
                "add",
                "mul",
                "pool",
                "interpolate",
                "matmul",
                "bmm",
                "scaled_dot_product_attention",
                "mean",
                "sum",
            }
        ),
        channel_scales=True,
    ),
    traps=(
        Trap(
            "signed activations that are concatenated, pooled or moved before a convolution, "
            f"which OpenVINO rounds to whole numbers: {traps.OUR_FILES}",
            shields.shield_signed_moves,
        ),
        Trap(
            "a transpose beside a 1x1 convolution with integer weights, which OpenVINO takes for "
            f"a change to channels last: {traps.OUR_FILES}",
            shields.shield_pointwise_transposes,
        ),
        Trap(
            f"16-bit quantizers, whose clipping OpenVINO drops: {traps.OUR_FILES}",
            shields.shield_wide_quantizers,
        ),
        Trap(
            "a transposed convolution whose weight has one scale, where OpenVINO scales the bias "
            f"wrongly: {traps.OUR_FILES}",
            rewrites.spread_transposed_scales,
        ),
        Trap(
            "a transposed convolution with unsigned weights, whose zero point OpenVINO ignores: "
            f"{traps.OUR_FILES}",
            shields.shield_unsigned_transposed,
        ),
        Trap(
            "a padded average of integers, which OpenVINO pads without regard to their zero "
            f"point: {traps.OUR_FILES}",
            shields.shield_padded_averages,
        ),
        Trap(
            "an average pool with no quantizer between it and a layer, whose result OpenVINO "
            f"rounds all the same: {traps.OUR_FILES}",
            shields.shield_unrounded_averages,
        ),
        Trap(
            "a gain or a quantizer after a reduction, which OpenVINO fuses wrongly: "
            f"{traps.OUR_FILES}",
            shields.shield_reductions,
        ),
        Trap(
            "a convolution without a bias that several nodes read, which OpenVINO scales wrongly: "
            f"{traps.OUR_FILES}",
            fusing.give_biases,
        ),
        Trap(
            f"integers that are padded with another integer than 0: {traps.OUR_FILES}",
            shields.shield_pads,
        ),
        Trap(
            f"an average of a few channels, which OpenVINO mixes up with AVX2: {traps.OUR_FILES}",
            shields.shield_narrow_averages,
        ),
        Trap(
            "a dynamic size that is also a convolution's, whose bias OpenVINO then loses: "
            f"{traps.OUR_FILES}",
            fusing.part_convolution_biases,
        ),
        traps.CEIL_MODE,
        Trap(
            "signed activations, for which OpenVINO's kernels lose bits or overflow. Export with "
            "signed=False, or --unsigned",
            rewrites.unsign,
        ),
        traps.SATURATION,
        Trap(
            "saturation: the product of two 8-bit activations, as in attention, overflows on a "
            f"processor without VNNI. {traps.FOR_ANY_PROCESSOR}",
            shields.shield_products,
        ),
    ),
    without_vnni=(processors.unsign_weights, shields.shield_products),
)
