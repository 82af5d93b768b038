"""Proves blocks equal to the source, by running the source."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..errors import ExtractionError, check_choice
from ..extraction import Graph, extract_layers, program_of, source_of
from ..modules.build import BATCHNORM_MODES
from ..report import Report
from ..support.contexts import exact_float32
from ..support.tolerances import relative_error, tolerance
from .taps import Taps


class Parity(Report):
    @property
    def ok(self) -> bool:
        """Whether every block is within its tolerance."""
        return bool(self.summary["ok"])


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
    source, rows = source_of(model), []
    with exact_float32(), torch.no_grad():
        program = program_of(source, require_inputs(example_inputs))
        if blocks is None:
            blocks = extract_layers(
                model if isinstance(model, Graph) else program, batchnorm=batchnorm
            )
        pairs, _ = Taps(program, blocks, batchnorm).run(source, example_inputs)
        if absent := [name for name in blocks if name not in pairs]:
            raise ExtractionError(
                f"The model did not run {absent[0]!r} again on the same inputs. "
                "Seed or remove the randomness in its control flow."
            )
        for name, block in blocks.items():
            x, expected = pairs.pop(name)
            error, limit = relative_error(block(x), expected), tolerance(expected.dtype)
            kind = program.matches[name].node.kind
            rows.append(
                {
                    "name": name,
                    "kind": kind,
                    "error": error,
                    "tolerance": limit,
                    "ok": error <= limit,
                }
            )
    return Parity(rows, program.skipped, ok=all(row["ok"] for row in rows))


def require_inputs(example_inputs: Any) -> Any:
    if example_inputs is None:
        raise ExtractionError("The source has to be run for this: pass example_inputs.")
    return example_inputs
