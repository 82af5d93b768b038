"""What `export_onnx` warns of, or refuses, once the file is made."""

from __future__ import annotations

import warnings
from pathlib import Path

import onnx_ir as ir

from ..errors import ExtractionError, quoted
from ..runtimes.common.patterns import op_of
from ..runtimes.common.runtime import Runtime
from .qdq import LAYER
from .subject import Subject


def check_for(runtime: Runtime, model: ir.Model, path: Path) -> None:
    """By its rules, and by loading the file where the runtime is here."""
    reasons, session = runtime.objections(model), None
    if not reasons and runtime.session.device == "cpu" and runtime.session.is_available():
        try:
            session = runtime.session(path, inspected=True)
        except ExtractionError as error:
            reasons = [str(error)]
    if reasons:
        more = f" (and {len(reasons) - 1} more)" if reasons[1:] else ""
        raise ExtractionError(
            f"{runtime.name} would not load this file: {reasons[0]}{more}. "
            f"retarget(..., runtime={runtime.name!r}) gives a model that it does load."
        )
    layers = [x for x in model.graph if LAYER in x.metadata_props]
    quantized = [x for x in layers if op_of(x.inputs[1]) not in ("", "Constant", "Transpose")]
    fused = (
        session.integer_layers(quantized)
        if session
        else {x for x in quantized if not runtime.why_float(x)}
    )
    if floats := [layer for layer in quantized if layer not in fused]:
        why = runtime.why_float(floats[0]) or "it is not fused"
        warnings.warn(
            f"{len(floats)} of {len(layers)} layers will run in float in {runtime.name}, such as "
            f"{floats[0].name!r}: {why}. retarget puts the quantizers where it fuses them.",
            stacklevel=2,
        )


def warn_of_float8(subject: Subject) -> None:
    if subject.float8:
        warnings.warn(
            f"The float8 weights of {quoted(subject.float8[:3])} are stored as wider floats, with "
            "the same values. The file is not smaller or faster for them.",
            stacklevel=2,
        )
