"""Proves blocks equal to the source, by running the source."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..errors import ExtractionError, check_choice
from ..extraction import Graph, extract_layers, program_of, source_of
from ..modules.build import BATCHNORM_MODES
from ..report import Report
from ..support.state import measuring
from ..support.tolerances import relative_error, tolerance
from .taps import Taps


class Parity(Report):
    @property
    def ok(self) -> bool:
        """Whether something was checked, and all of it is within its tolerance."""
        return bool(self.summary["ok"])


@measuring
def verify(
    model: Any,
    example_inputs: Any,
    *,
    batchnorm: str = "frozen",
    blocks: Mapping[str, nn.Module] | None = None,
) -> Parity:
    """Feed each block the input that its layer gets in the source, and compare the outputs.

    `blocks` are checked in place of freshly extracted ones.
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
        x, expected = tapped.pop(name)
        error, limit = relative_error(block(x), expected), tolerance(expected.dtype)
        kind = program.matches[name].node.kind
        rows.append({"name": name, "kind": kind, "error": error, "tolerance": limit})
        rows[-1]["ok"] = error <= limit
    return Parity(rows, program.skipped, ok=bool(rows) and all(row["ok"] for row in rows))
