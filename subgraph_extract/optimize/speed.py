"""Times a model's file beside the float one, and if it loses, finds what would win."""

from __future__ import annotations

import tempfile
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from ..deploy import runtimes
from ..deploy.against_float import speed_against
from ..deploy.onnx_file import export_onnx
from ..deploy.processors import why_not_here
from ..deploy.runtime import Runtime
from ..errors import ExtractionError, first_line
from ..extract.extraction import program_of
from ..support.data import inputs_for, rows_of
from ..support.inputs import Inputs
from ..support.memory import ignoring, raise_if_out_of_memory


def speed_of(
    model: nn.Module,
    reference: nn.Module,
    source: nn.Module,
    batch: Inputs,
    runtime: Runtime,
    processor: str,
) -> dict[str, Any]:
    """On one sample, if the model takes that. `source` is what `model` was made from."""
    if obstacle := why_not_here(runtime, processor):
        return {"speedup": None, "speed": f"not measured: {obstacle}"}
    with ignoring(ExtractionError):
        program_of(model, single := rows_of(batch, slice(1)))
        batch = single
    try:
        figures = _timed(model, reference, batch, runtime, processor)
    except ExtractionError as error:
        raise_if_out_of_memory(error)
        return {"speedup": None, "speed": f"not measured: {first_line(error)}"}
    if figures["speedup"] < 1:
        advice = _advice(source, reference, batch, runtime, processor, figures["float_ms"])
        figures["speed"] += f". {advice}"
    return figures


def _timed(
    model: nn.Module, reference: nn.Module, batch: Inputs, runtime: Runtime, processor: str
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.onnx")
        export_onnx(model, batch, path, runtime=runtime.name, processor=processor)
        return speed_against(reference, batch, inputs_for(model, batch), path, runtime)


def _advice(
    source: nn.Module,
    reference: nn.Module,
    batch: Inputs,
    tried: Runtime,
    processor: str,
    float_ms: float,
) -> str:
    for other in map(runtimes.named, runtimes.NAMES):
        if (
            other is not tried
            and other.session.device == tried.session.device
            and other.session.is_available()
        ):
            with ignoring(ExtractionError):
                figures = _timed(source, reference, batch, other, processor)
                if figures["ms"] < min(float_ms, figures["float_ms"]):
                    gain = float_ms / figures["ms"]
                    return f"In {other.name}, the given model runs {gain:.2f} times as fast as that"
    return "Ship the float model, unless size is what counts"
