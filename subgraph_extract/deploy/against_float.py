"""What a file gains and loses beside the float model's own file, measured in the runtime."""

import functools
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..analysis.workspace import Workspace
from ..errors import ExtractionError, first_line
from ..extract.extraction import program_of, source_of
from ..ir.program import Program
from ..support.data import inputs_for, rows_of
from ..support.inputs import Inputs, Model
from ..support.memory import ignoring, raise_if_out_of_memory
from ..support.timing import race
from . import runtimes
from .onnx_file import export_onnx
from .processors import why_not_here
from .runtime import Runtime

_COSTLIEST = 3


def speed_against(
    float_model: Model, example_inputs: Inputs, inputs: list[Tensor], path: Path, runtime: Runtime
) -> dict[str, Any]:
    """On torch's number of threads. If the file is slower, `speed` says where its time goes."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        plain = Path(folder, "float.onnx")
        export_onnx(float_model, example_inputs, plain, runtime=runtime.name)
        ours, theirs = seconds_of(
            runtime, {path: inputs, plain: inputs_for(source_of(float_model), example_inputs)}
        )
    figures = {"ms": ours * 1e3, "float_ms": theirs * 1e3, "speedup": theirs / ours}
    if ours <= theirs:
        return figures | {"speed": f"{theirs / ours:.2f} times as fast as the float file"}
    costs = costliest(runtime, path, inputs)
    said = f"slower than the float file, at {theirs / ours:.2f} of its speed in {runtime.name}"
    return figures | {"speed": f"{said}. Most time goes to {costs}" if costs else said}


def seconds_of(runtime: Runtime, files: dict[Path, list[Tensor]]) -> list[float]:
    """Of one run of each file on its inputs, timed in turns."""
    works = {
        str(path): functools.partial(runtime.session(path, torch.get_num_threads()).run, inputs)
        for path, inputs in files.items()
    }
    timings = race(works, torch.device("cpu"), rounds=21, patience=2.0, settle=True)
    return [timing.median for timing in timings.values()]


def costliest(runtime: Runtime, path: Path, inputs: list[Tensor]) -> str:
    session = runtime.session(path, torch.get_num_threads(), profiled=True)
    for _ in range(10):
        session.run(inputs)
    costs = session.costs()
    worst = sorted(costs, key=costs.__getitem__, reverse=True)[:_COSTLIEST]
    return ", ".join(f"{op} ({costs[op] / (sum(costs.values()) or 1):.0%})" for op in worst)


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
