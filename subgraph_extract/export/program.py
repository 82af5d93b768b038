"""Captures an extracted module with `torch.export`, for any batch size that it holds for."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..modules.region import Region, cut_of
from ..support.models import device_of
from ..support.state import grad_mode, keep_rng, under
from ..support.trees import map_tensors


@under(grad_mode(False), keep_rng)
def capture_program(
    module: nn.Module, inputs: tuple[Any, ...], stand_in: nn.Module | None = None
) -> torch.export.ExportedProgram:
    """With `stand_in`, that is exported instead: a form of the module that need not run."""
    inputs = map_tensors(inputs, lambda x: x.detach().to(device_of(module) or "cpu", copy=True))
    check_runs(module, inputs)
    regions = [part for part in module.modules() if isinstance(part, Region)]
    batch = next((x.shape[:1] for x in inputs if isinstance(x, Tensor)), ())
    batched = [isinstance(x, Tensor) and x.dim() > 1 and x.shape[:1] == batch for x in inputs]
    # Torch takes a size of 1 for a constant.
    more = tuple(torch.cat([x, x[:1]]) if b else x for x, b in zip(inputs, batched, strict=True))
    shapes = torch.export.ShapesCollection()
    if (
        not any(cut_of(region).tests_batch() for region in regions)
        and _failure(module, more) is None
    ):
        inputs = more
        for x in (x for x, b in zip(inputs, batched, strict=True) if b):
            shapes[x] = {0: torch.export.Dim.AUTO}
    elif any(batched):
        warnings.warn(
            f"The module only holds for a batch of {sum(batch)}, and is exported so.", stacklevel=3
        )
    try:
        return torch.export.export(stand_in or module, inputs, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        raise ExtractionError(
            f"torch.export cannot capture this module: {str(error).strip().splitlines()[0]}\n"
            "Export a region without that call."
        ) from error


def check_runs(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    if (error := _failure(module, inputs)) is not None:
        raise ExtractionError(
            f"The module raised {type(error).__name__} on its example inputs: {error}\n"
            "Pass the tensors that enter it, not those of the whole model."
        ) from error


@under(grad_mode(False), keep_rng)
def _failure(module: nn.Module, inputs: tuple[Any, ...]) -> Exception | None:
    try:
        module(*map_tensors(inputs, Tensor.clone))
    except Exception as error:
        return error
    return None
