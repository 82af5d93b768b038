"""Proves blocks equal to the source, by running the source."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .errors import ExtractionError, check_choice, suggest
from .extraction import Graph, extract_layers, source_of, view
from .frontends import observe
from .frontends.sandbox import without_autocast
from .modules.build import BATCHNORM_MODES
from .report import Report

_TOLERANCES = {torch.float64: 1e-10, torch.float16: 5e-3, torch.bfloat16: 4e-2}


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
        graph = view(source, require_inputs(example_inputs))
        if blocks is None:
            blocks = extract_layers(
                model if isinstance(model, Graph) else graph, batchnorm=batchnorm
            )
        pairs = tapped(graph, example_inputs, list(blocks), batchnorm)
        for name, block in blocks.items():
            x, expected = pairs.pop(name)
            error, limit = relative_error(block(x), expected), tolerance(expected.dtype)
            kind = graph._matches[name].node.kind
            rows.append(
                {
                    "name": name,
                    "kind": kind,
                    "error": error,
                    "tolerance": limit,
                    "ok": error <= limit,
                }
            )
    return Parity(rows, graph.skipped, ok=all(row["ok"] for row in rows))


def require_inputs(example_inputs: Any) -> Any:
    if example_inputs is None:
        raise ExtractionError("The source has to be run for this: pass example_inputs.")
    return example_inputs


def tapped(
    graph: Graph, inputs: Any, names: list[str], batchnorm: str = "frozen"
) -> dict[str, tuple[Tensor, Tensor]]:
    """What enters and leaves each named layer when the graph's source runs on `inputs`."""
    ends = {}
    for name in names:
        if name not in graph._matches:
            raise ExtractionError(
                f"No layer {name!r} runs on these inputs. {suggest(name, graph._matches)}"
            )
        match = graph._matches[name]
        ends[name] = match.input.name, match.output(batchnorm).name
    seen, _ = observe(source_of(graph), inputs, {end for pair in ends.values() for end in pair})
    if absent := [name for name, pair in ends.items() if not seen.keys() >= set(pair)]:
        raise ExtractionError(
            f"The model did not run {absent[0]!r} again on the same inputs. "
            "Seed or remove the randomness in its control flow."
        )
    return {name: (seen[x], seen[y]) for name, (x, y) in ends.items()}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, over the largest expected magnitude."""
    if actual.shape != expected.shape:
        return math.inf
    finite = expected.isfinite()
    if not finite.all():
        alike = (actual == expected) | (actual.isnan() & expected.isnan())
        return (
            relative_error(actual[finite], expected[finite]) if alike[~finite].all() else math.inf
        )
    if not expected.numel():
        return 0.0
    wide = torch.promote_types(expected.dtype, torch.float32)
    difference = (actual.detach().to(wide) - expected.to(wide)).abs().max()
    error = float(difference) / (float(expected.abs().max()) or 1.0)
    return math.inf if math.isnan(error) else error


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCES.get(dtype, 1e-4)


@contextlib.contextmanager
def exact_float32(precision: str = "ieee") -> Iterator[None]:
    """Turn autocast off, and TF32, which costs three digits. `precision="tf32"` turns that on."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    with contextlib.ExitStack() as stack:
        for switch in (*switches, backends.mkldnn.matmul):
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # Torch raises when code reads its older switches, unless they agree with the newer ones.
        with contextlib.suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            backends.cudnn.allow_tf32 = precision == "tf32"
            torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        for switch in switches:
            switch.fp32_precision = precision
        stack.enter_context(without_autocast())
        yield
