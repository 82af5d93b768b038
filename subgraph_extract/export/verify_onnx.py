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

from ..analysis.verify import Parity
from ..errors import ExtractionError, check_choice
from ..files import PathLike
from ..pairing.outputs import OutputMeter, outputs_of
from ..pairing.spread import Allowance
from ..report import Row
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from ..support.tolerances import TIES_TOLERANCE
from ..support.types import Inputs, Model
from . import causes, probes
from .layer_check import LayerCheck, Source, Verdict, checks_of
from .onnx_file import save
from .runtimes import RUNTIMES, Session, Unoptimized

_LOWERED_STEPS = 5
"""What a runtime's own lower precision may cost a layer: bfloat16's tolerance, in 8-bit steps."""


@on_out_of_memory("the example's batch size")
@measuring
def verify_onnx(
    model: Model, example_inputs: Inputs, path: PathLike, *, runtime: str = "onnxruntime"
) -> Parity:
    """Run the file with the runtime's default options, and compare it with the source.

    Each layer is judged on the input that it got in the runtime, so an error shows only in the
    layer that makes it. The outputs are judged on the file as it is.
    """
    check_choice("runtime", runtime, tuple(RUNTIMES))
    kind, path = RUNTIMES[runtime], Path(path)
    kind.imported()
    file = _load(path)
    source = Source.of(model, example_inputs)
    session = kind(path)
    actual, integer_layers = session.run(source.inputs), session.integer_layers()
    del session
    allowance = Allowance(source.program, source.inputs)

    def is_right(outputs: list[Tensor]) -> bool:
        return allowance.excess(outputs, source.outputs) is None

    def is_wrong_as_written() -> bool:
        try:
            return not is_right(Unoptimized(path).run(source.inputs))
        except ExtractionError:  # onnxruntime is not installed.
            return False

    lowered = not is_right(actual) and is_right(kind(path, full_precision=True).run(source.inputs))
    if lowered:  # The runtime rounds activations, so it is held to what a quantized model is.
        allowance.limit = max(allowance.limit, TIES_TOLERANCE)
    rows = _rows(file, checks_of(source.program), source.inputs, runtime)
    if failed := [row for row in rows if not row["ok"]]:
        cause = f"{failed[0]['name']}: {failed[0]['note']}"
    elif is_right(actual):
        cause = ""
    elif lowered:
        cause = causes.LOWERED
    elif is_wrong_as_written():
        cause = causes.ELSEWHERE
    else:
        cause = causes.between_layers(file.graph, runtime, allowance.rounds)
    limit = -20 * math.log10(allowance.limit) if allowance.limit else None
    return Parity(
        rows,
        source.program.skipped,
        runtime=runtime,
        **_output_figures(source, actual),
        least_sqnr=limit,
        integer_layers=integer_layers,
        cause=cause,
        ok=not cause,
    )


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
    file: ir.Model, checks: Mapping[str, LayerCheck], inputs: list[Tensor], runtime: str
) -> list[Row]:
    matches = {name: check.match for name, check in checks.items()}
    located = probes.locate(file.graph, matches, {k: x.grid is not None for k, x in checks.items()})
    graph = file.graph
    wanted = [reading.value for place in located.values() for reading in place]
    graph.outputs.extend(
        x for x in dict.fromkeys(wanted) if x not in (*graph.outputs, *graph.inputs)
    )

    def verdicts(session: Session, names: Any) -> dict[str, Verdict]:
        found = dict(zip(graph.outputs, session.run(inputs), strict=True))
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
        real, precise, literal = verdicts(RUNTIMES[runtime](path), located), {}, {}
        if doubtful := [name for name, verdict in real.items() if not verdict.ok]:
            precise = verdicts(RUNTIMES[runtime](path, full_precision=True), doubtful)
        if doubtful := [name for name, verdict in precise.items() if not verdict.ok]:
            with contextlib.suppress(ExtractionError):  # onnxruntime is not installed.
                literal = verdicts(Unoptimized(path), doubtful)

    def row(name: str, check: LayerCheck) -> Row:
        steps = real[name].steps if name in real else None
        if steps is None:
            ok, note = False, f"the file has no such layer, so {causes.OTHER_WEIGHTS}"
        elif real[name].ok:
            ok, note = True, ""
        elif precise[name].ok:
            ok = steps <= _LOWERED_STEPS
            note = "the runtime lowers its precision" if ok else causes.LOWERED
        else:
            ok, note = False, causes.in_layer(check, literal.get(name), graph, runtime)
        match, grid = check.match, check.match.layer.grid
        facts = {"name": match.name, "kind": match.node.kind, "bits": grid and grid.bits}
        return facts | {"steps": steps, "ok": ok, "note": note}

    return [row(name, check) for name, check in checks.items()]
