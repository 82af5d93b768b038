"""Proves blocks equal to the source, by running the source."""

import math
from collections.abc import Mapping

from torch import nn

from ..errors import ExtractionError, check_choice
from ..extract.build import BATCHNORM_MODES
from ..extract.extraction import Graph, extract_layers, program_of, source_of
from ..extract.region import Region, cut_of
from ..ir.program import Program
from ..report import Report, Row
from ..support.inputs import Inputs, Model
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from ..support.tolerances import TIES_TOLERANCE, relative_error, rms_error, tolerance
from ..support.trees import tensors_in
from .capture import Taps, Tensors


class Parity(Report):
    """The report of a check against the source."""


@on_out_of_memory("the example's batch size")
@measuring
def verify(
    model: Model,
    example_inputs: Inputs,
    *,
    batchnorm: str = "frozen",
    blocks: Mapping[str, nn.Module] | None = None,
) -> Parity:
    """Feed each block the input that its layer gets in the source, and compare the outputs.

    `blocks` are checked in place of freshly extracted ones. A region goes under its module's path.
    """
    check_choice("batchnorm", batchnorm, BATCHNORM_MODES)
    if example_inputs is None:
        raise ExtractionError("The source has to be run for this: pass example_inputs.")
    source = source_of(model)
    program = program_of(source, example_inputs)
    if blocks is None:
        blocks = extract_layers(model if isinstance(model, Graph) else program, batchnorm=batchnorm)
    tapped, _ = Taps(program, blocks, batchnorm).run(source, example_inputs)
    rows = []
    for name, block in blocks.items():
        if name not in tapped:
            raise ExtractionError(
                f"The model did not run {name!r} again on the same inputs. "
                "Seed or remove the randomness in its control flow."
            )
        rows.append(_row(program, name, block, *tapped.pop(name)))
    return Parity(rows, program.skipped, ok=bool(rows) and all(row["ok"] for row in rows))


def _row(program: Program, name: str, module: nn.Module, x: Tensors, y: Tensors) -> Row:
    """Where a region has quantizers on its activations, a few values may be a step away."""
    actual, expected = tensors_in(module(*tensors_in(x))), tensors_in(y)
    pairs = list(zip(actual, expected, strict=False))
    error = (
        max(relative_error(*pair) for pair in pairs) if len(actual) == len(expected) else math.inf
    )
    limit = max(tolerance(tensor.dtype) for tensor in expected)
    if limit < error < math.inf and isinstance(module, Region) and cut_of(module).rounds():
        error, limit = max(rms_error(*pair) for pair in pairs), max(limit, TIES_TOLERANCE)
    kind = program.matches[name].node.kind if name in program.matches else "region"
    is_all_nan = all(y.numel() and y.isnan().all() for y in expected)
    if is_all_nan or any(x.isnan().any() for x in module.parameters()):  # NaN would equal NaN.
        error = math.nan
    return {"name": name, "kind": kind, "error": error, "tolerance": limit, "ok": error <= limit}
