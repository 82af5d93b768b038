"""Traps that several runtimes have, and the experiments that show them."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from .editing import add_initializer
from .patterns import LAYER_OPS, array_of, is_constant, op_of
from .rewrites import pad_pools_apart
from .runtime import Trap

OUR_FILES = "write the file with export_onnx, for this runtime"


def halve_weights(graph: ir.Graph) -> bool:
    """To 7 bits, on scales that are twice as large. It is not exact, and only for experiments."""
    changed = False
    for layer in [node for node in graph if node.op_type in LAYER_OPS]:
        weight: Any = layer.inputs[1].producer()  # type: ignore[union-attr]
        if op_of(layer.inputs[1]) == "DequantizeLinear" and is_constant(weight.inputs[0]):
            integers = array_of(weight.inputs[0])
            if integers.dtype == "int8" and abs(integers.astype(int)).max() > 64:
                for position, values in enumerate((integers // 2, array_of(weight.inputs[1]) * 2)):
                    name, kind = (
                        f"{weight.outputs[0].name}.{position}.half",
                        weight.inputs[position].dtype,
                    )
                    weight.replace_input_with(position, add_initializer(graph, name, values, kind))
                changed = True
    return changed


SATURATION = Trap(
    "saturation: this processor has no VNNI, so its kernels overflow on 8-bit weights. retarget "
    "narrows them to 7 bits, and so does NNCF's OverflowFix.ENABLE",
    halve_weights,
)
CEIL_MODE = Trap(
    f"an average pool with ceil_mode, whose last window the runtime counts wrongly: {OUR_FILES}",
    pad_pools_apart,
)
