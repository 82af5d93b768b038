"""What `export_onnx` warns of, or refuses, once the file is made."""

import warnings
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..errors import ExtractionError, quoted
from ..extract.placement import History
from .onnx_graph import op_of
from .qdq import LAYER
from .runtime import Runtime
from .subject import Subject


def check_for(
    runtime: Runtime, model: ir.Model, path: Path, history: History, processor: str
) -> None:
    """By its rules, and by loading the file where the runtime is here."""
    if reasons := runtime.objections(model):
        more = f" (and {len(reasons) - 1} more)" if reasons[1:] else ""
        raise ExtractionError(
            f"{runtime.name} would not load this file: {reasons[0]}{more}. "
            f"retarget(..., runtime={runtime.name!r}) gives quantizers that it takes."
        )
    if runtime.saturations(processor) and history.processor != processor:
        warnings.warn(
            f"The model was quantized for processor={history.processor!r}. This file is right on "
            "any, and slower for it. If it is only served there, pass that processor here too.",
            stacklevel=2,
        )
    is_here = runtime.session.device == "cpu" and runtime.session.is_available()
    session = runtime.session(path, inspected=True) if is_here else None
    layers = [x for x in model.graph if LAYER in x.metadata_props]
    quantized = [x for x in layers if op_of(x.inputs[1]) not in ("", "Constant", "Transpose")]
    fused = {layer for layer in quantized if not runtime.why_float(layer)}
    fused = session.integer_layers(quantized) if session else fused
    floats = {layer: runtime.why_float(layer) for layer in quantized if layer not in fused}
    if floats:
        mendable = [layer for layer, why in floats.items() if why and _could_fuse(layer, runtime)]
        layer = next(iter(mendable or floats))
        advice = " retarget puts the quantizers where it fuses them."
        advice = advice if mendable and history.runtime != runtime.name else ""
        warnings.warn(
            f"{len(floats)} of {len(layers)} layers will run in float in {runtime.name}, such as "
            f"{layer.name!r}: {floats[layer] or 'it is not fused'}.{advice}",
            stacklevel=2,
        )


def _could_fuse(layer: ir.Node, runtime: Runtime) -> bool:
    """Whether the runtime has a kernel for its kind. Scales in groups are the user's choice."""
    weight: Any = layer.inputs[1].producer()  # type: ignore[union-attr]
    has_kernel = layer.op_type != "ConvTranspose" or "conv_transpose2d" in runtime.fusion.layers
    return has_kernel and not weight.attributes.get_int("block_size", 0)


def warn_of_float8(subject: Subject) -> None:
    if subject.float8:
        warnings.warn(
            f"The float8 weights of {quoted(subject.float8[:3])} are stored as wider floats, with "
            "the same values. The file is not smaller or faster for them.",
            stacklevel=2,
        )
