"""Picks the fastest way to run a block that agrees with it."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..export.program import check_runs
from ..modules.block import Block, folded
from ..report import Report
from ..support.inputs import as_arguments
from ..support.models import clone, device_of, set_eval
from ..support.state import keep_rng, measuring, under
from ..support.tolerances import relative_error, tolerance
from ..support.trees import leaves
from . import kernels
from .timing import race

INT8_TOLERANCE = 1e-3
_MARGIN = 0.95  # A candidate must beat the block by more than the clock's noise.
Maker = Callable[[], nn.Module]


@under(keep_rng)
def accelerate(
    block: nn.Module, example_inputs: Any, *, int8: bool = False, compile: bool = False
) -> nn.Module:
    """A new module. Its `backend` names the winner, and its `acceleration_report` lists them all.

    `int8` lets integer kernels compete. They round the input to `layer.input_grid`, and so agree
    with the block on inputs that are on it. `compile` lets `torch.compile` compete.
    """
    if not isinstance(block, nn.Module):
        raise ExtractionError(f"Expected a block or a region, not a {type(block).__name__}.")
    args, kwargs = as_arguments(example_inputs)
    inputs = (*args, *kwargs.values())
    device = device_of(block) or inputs[0].device
    inputs = tuple(x.detach().to(device, copy=True) for x in inputs)
    block = clone(block)
    set_eval(list(block.modules()))
    check_runs(block, inputs)
    modules, notes = {}, {}
    with torch.no_grad(), torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
        for name, make in _candidates(block, inputs[0], int8, compile).items():
            try:
                module = make()
                notes[name] = "" if name == "block" else _disagreement(name, module, block, inputs)
            except Exception as error:  # This build of torch, or this processor, lacks it.
                notes[name] = f"skipped: {(str(error) or repr(error)).splitlines()[0]}"
            if not notes[name]:
                modules[name] = module
        timings = race({n: functools.partial(m, *inputs) for n, m in modules.items()}, device)
    best = min(timings, key=lambda name: timings[name].median / (1 if name == "block" else _MARGIN))
    rows = [
        {"name": name, "ms": timings[name].median * 1e3 if name in timings else None, "note": note}
        for name, note in notes.items()
    ]
    vars(modules[best]).update(backend=best, acceleration_report=Report(rows, backend=best))
    return modules[best].eval()


def _candidates(module: nn.Module, x: Tensor, int8: bool, compile: bool) -> dict[str, Maker]:
    def fresh() -> Any:
        twin = copy.deepcopy(module).requires_grad_(False)
        return folded(twin) if isinstance(twin, Block) else twin

    def kernel(kind: type[kernels.Kernel]) -> Maker:
        return lambda: kind(fresh(), x)

    makers: dict[str, Maker] = {"block": lambda: copy.deepcopy(module).requires_grad_(False)}
    if isinstance(module, Block):
        makers["folded"] = fresh
        if module.weight.dim() > 3:
            makers["channels_last"] = kernel(kernels.ChannelsLast)
        if module.weight.dim() > 2 and module.weight[0, 0].numel() == 1:
            makers["matmul"] = kernel(kernels.Pointwise)
        if x.is_cpu:
            makers["prepacked"] = kernel(kernels.Prepacked)
        if x.is_cpu and int8:
            makers["int8"] = kernel(kernels.Int8)
        if x.is_cuda:
            makers["cuda_graph"] = kernel(kernels.CudaGraph)
    if compile:
        makers["compiled"] = lambda: _compiled(fresh())
    return makers


def _compiled(module: nn.Module) -> nn.Module:
    module.compile()
    return module


@measuring
def _disagreement(name: str, candidate: nn.Module, block: Any, inputs: tuple[Tensor, ...]) -> str:
    """On the example, and on noise: an example of zeros would hide any wrong weight."""
    generator = torch.Generator().manual_seed(0)
    trials = [inputs]
    if isinstance(block, Block):
        noise = torch.randn(inputs[0].shape, generator=generator).to(inputs[0])
        if name == "int8" and (grid := block.layer.input_grid):  # Large integers can saturate.
            noise *= grid.scale.max() * 2**grid.bits
            trials = [(grid.snap(x),) for x in (inputs[0], noise)]
        else:
            trials.append((noise,))
    for trial in trials:
        for actual, expected in zip(leaves(candidate(*trial)), leaves(block(*trial)), strict=True):
            limit = INT8_TOLERANCE if name == "int8" else tolerance(expected.dtype)
            if (error := relative_error(actual, expected)) > limit:
                return f"dropped: it differs from the block by {error:.1e}"
    return ""
