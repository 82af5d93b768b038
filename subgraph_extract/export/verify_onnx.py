"""Proves an ONNX file against its source, in a real runtime, layer by layer."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import Tensor

from ..analysis.outputs import OutputMeter, outputs_of
from ..analysis.spread import Allowance
from ..analysis.verify import Parity
from ..errors import ExtractionError, check_choice
from ..files import PathLike
from ..quantizers.grid import SAFE_PEAK, is_signed_symmetric, peak_integer
from ..report import Row
from ..support.state import measuring
from . import probes
from .layer_check import LayerCheck, Source, Verdict, checks_of
from .onnx_file import save
from .runtimes import RUNTIMES, Session, Unoptimized, may_saturate

_OTHER_WEIGHTS = "the file holds other weights or quantizers than this model: export it again"
_SATURATION = (
    "saturation: this processor has no VNNI, so its kernels overflow on 8-bit weights. Quantize "
    "them to 7 bits (NNCF's OverflowFix.ENABLE), or set onnxruntime's session.x64quantprecision=1"
)
_SIGNED = (
    "signed activations: without VNNI, the runtime's kernels for them lose bits or overflow. "
    "Export with signed=False, or --unsigned. If that is not enough, quantize them asymmetrically"
)
_ATTENTION = (
    "saturation: this processor has no VNNI, so the product of two 8-bit activations, as in "
    "attention, overflows. Leave those products unquantized"
)
_MERGED = (
    "merged quantizers: the runtime turns two Q/DQ pairs in a row into one. Remove one from the "
    "model, or set onnxruntime's session.disable_double_qdq_remover=1"
)
_FLOAT_WEIGHT = (
    "a float weight between quantizers, which the runtime quantizes by itself: quantize it in the "
    "model, or write the file with export_onnx"
)
_FUSED = (
    "the file is right, but the runtime's kernel computes something else: turn off its lower "
    "precisions, such as OpenVINO's bfloat16, or its optimizations"
)
_ELSEWHERE = (
    "the layers are right, so the file differs between them: in an embedding, a norm or a "
    "quantizer. It may be from other weights: export it again"
)
_DYNAMIC_STEPS = 3
"""A runtime may quantize a float input on the fly, which costs about so many 8-bit steps."""


@measuring
def verify_onnx(
    model: Any, example_inputs: Any, path: PathLike, *, runtime: str = "onnxruntime"
) -> Parity:
    """Run the file with the runtime's default options, and compare it with the source.

    Each layer is judged on the input that it got in the runtime, so an error shows only in the
    layer that makes it. The outputs are judged on the file as it is.
    """
    check_choice("runtime", runtime, tuple(RUNTIMES))
    RUNTIMES[runtime].imported()
    file = _load(Path(path))
    source = Source.of(model, example_inputs)
    session = RUNTIMES[runtime](Path(path))
    actual = session.run(source.inputs)
    allowance = Allowance(source.program, source.inputs)
    wrong = allowance.excess(actual, source.outputs) is not None
    summary = _output_figures(source, actual)
    integer_layers = session.integer_layers()
    del session
    rows = _rows(file, checks_of(source.program), source.inputs, RUNTIMES[runtime])
    failed = [row for row in rows if not row["ok"]]
    cause = f"{failed[0]['name']}: {failed[0]['note']}" if failed else ""
    if wrong and not failed:
        cause = _cause_between_layers(file.graph, Path(path), source, allowance)
    limit = -20 * math.log10(allowance.limit) if allowance.limit else None
    return Parity(
        rows,
        source.program.skipped,
        runtime=runtime,
        **summary,
        least_sqnr=limit,
        integer_layers=integer_layers,
        cause=cause,
        ok=not (wrong or failed),
    )


def _cause_between_layers(graph: ir.Graph, path: Path, source: Source, allowance: Allowance) -> str:
    with contextlib.suppress(ExtractionError):  # onnxruntime is not installed.
        if allowance.excess(Unoptimized(path).run(source.inputs), source.outputs) is not None:
            return _ELSEWHERE
    if probes.has_pairs_in_a_row(graph):
        return _MERGED
    if may_saturate() and probes.has_signed_activations(graph):
        return _SIGNED
    is_at_risk = may_saturate() and allowance.rounds and probes.multiplies_activations(graph)
    return _ATTENTION if is_at_risk else _FUSED


def _load(path: Path) -> ir.Model:
    try:
        return ir.load(path, format="protobuf")
    except Exception as error:
        why = error.strerror if isinstance(error, OSError) else "it is truncated, or not ONNX"
        raise ExtractionError(f"Cannot read {str(path)!r}: {why}.") from error


def _output_figures(source: Source, actual: list[Tensor]) -> dict[str, Any]:
    described, meter = outputs_of(source.program.tape), OutputMeter()
    places = [source.program.tape.outputs.index(output.node) for output in described.values()]
    found = [actual[n] for n in places] if len(actual) == len(source.outputs) else []
    meter.add(described, found, [source.outputs[n] for n in places], None)
    return meter.summary()


def _rows(
    file: ir.Model, checks: Mapping[str, LayerCheck], inputs: list[Tensor], runtime: type[Session]
) -> list[Row]:
    matches = {name: check.match for name, check in checks.items()}
    located = probes.locate(file.graph, matches, {k: x.grid is not None for k, x in checks.items()})
    graph = file.graph
    wanted = [reading.value for place in located.values() for reading in place]
    graph.outputs.extend(
        x for x in dict.fromkeys(wanted) if x not in (*graph.outputs, *graph.inputs)
    )

    def verdicts(kind: type[Session], path: Path, names: Any) -> dict[str, Verdict]:
        found = dict(zip(graph.outputs, kind(path).run(inputs), strict=True))
        found |= zip(graph.inputs, inputs, strict=False)
        return {
            name: checks[name].judge(
                entering.floats(found), leaving.floats(found), leaving.quantizer is not None
            )
            for name in names
            for entering, leaving in [located[name]]
        }

    with tempfile.TemporaryDirectory() as folder:
        save(file, path := Path(folder, "probed.onnx"), check=False)
        real = verdicts(runtime, path, located)
        doubtful, literal = [name for name, verdict in real.items() if not verdict.ok], {}
        if doubtful:
            with contextlib.suppress(ExtractionError):  # onnxruntime is not installed.
                literal = verdicts(Unoptimized, path, doubtful)
    signed = probes.has_signed_activations(graph)
    return [
        _row(check, real.get(name), literal.get(name), signed) for name, check in checks.items()
    ]


def _row(check: LayerCheck, real: Verdict | None, literal: Verdict | None, signed: bool) -> Row:
    """`literal` is the verdict on what the file says, without the runtime's optimizations."""
    grid, ok, note = check.match.layer.grid, bool(real and real.ok), ""
    input_grid = check.match.layer.input_grid
    integer = check.grid is not None or input_grid is not None
    if input_grid is not None:
        signed |= is_signed_symmetric(input_grid)  # OpenVINO may make them so again.
    saturates = grid is not None and may_saturate() and peak_integer(grid) > SAFE_PEAK
    if real is None:
        note = f"the file has no such layer, so {_OTHER_WEIGHTS}"
    elif ok:
        pass
    elif (literal is None and not saturates) or (literal is not None and not literal.ok):
        note = _OTHER_WEIGHTS
    elif grid is not None and not integer and real.steps <= _DYNAMIC_STEPS:
        ok, note = True, "the runtime quantizes its input on the fly"
    elif grid is None and check.grid is not None and input_grid is not None:
        note = _FLOAT_WEIGHT
    else:
        note = _SATURATION if saturates else _SIGNED if signed and may_saturate() else _FUSED
    facts = {"name": check.match.name, "kind": check.match.node.kind, "bits": grid and grid.bits}
    return facts | {"steps": real and real.steps, "ok": ok, "note": note}
