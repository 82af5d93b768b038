"""Times a model's file beside the float one, and if it loses, finds what would win."""

import functools
import tempfile
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from ..analysis.workspace import Workspace
from ..deploy import runtimes
from ..deploy.against_float import speed_against
from ..deploy.onnx_file import export_onnx
from ..deploy.processors import why_not_here
from ..deploy.runtime import Runtime
from ..errors import ExtractionError, first_line
from ..extract.extraction import program_of, source_of
from ..ir.program import Program
from ..support.data import inputs_for, rows_of
from ..support.inputs import Inputs, Model
from ..support.memory import ignoring, raise_if_out_of_memory


def speed_of(
    workspace: Workspace, model: nn.Module, runtime: Runtime, processor: str
) -> dict[str, Any]:
    """On one sample, if the model takes that."""
    if obstacle := why_not_here(runtime, processor):
        return {"speedup": None, "speed": f"not measured: {obstacle}"}
    batch, program = workspace.samples.first, None
    with ignoring(ExtractionError):
        program, batch = program_of(model, single := rows_of(batch, slice(1))), single
    try:
        timed = functools.partial(_timed, workspace.reference(batch), batch, processor)
        figures = timed(program or model, runtime)
    except ExtractionError as error:
        raise_if_out_of_memory(error)
        return {"speedup": None, "speed": f"not measured: {first_line(error)}"}
    if figures["speedup"] >= 1:
        return figures
    advice, float_ms = "Ship the float model, unless size is what counts", figures["float_ms"]
    for other in (x for x in map(runtimes.named, runtimes.NAMES) if x is not runtime):
        if other.session.device == runtime.session.device and other.session.is_available():
            with ignoring(ExtractionError):
                theirs = timed(workspace.quantized(batch), other)
                if theirs["ms"] < min(float_ms, theirs["float_ms"]):
                    gain = float_ms / theirs["ms"]
                    advice = (
                        f"In {other.name}, the given model runs {gain:.2f} times as fast as that"
                    )
    return figures | {"speed": f"{figures['speed']}. {advice}"}


def _timed(
    reference: Program, batch: Inputs, processor: str, model: Model, runtime: Runtime
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.onnx")
        export_onnx(model, batch, path, runtime=runtime.name, processor=processor)
        return speed_against(reference, batch, inputs_for(source_of(model), batch), path, runtime)
