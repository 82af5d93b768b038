"""What a file gains and loses beside the float model's own file, measured in the runtime."""

from __future__ import annotations

import functools
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..extract.extraction import source_of
from ..support.data import inputs_for
from ..support.inputs import Inputs, Model
from ..support.timing import race
from .onnx_file import export_onnx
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
