"""Proves an ONNX file against its source, and reports on each layer."""

import math
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..analysis.verify import Parity
from ..extract.extraction import program_of, source_of
from ..frontends import call
from ..report import Row
from ..support.files import PathLike
from ..support.inputs import Inputs, Model
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from . import runtimes
from .against_float import speed_against
from .onnx_graph import op_of
from .processors import check_processor, why_not_here
from .proof_batches import doubtful_batch
from .proof_file import File
from .proof_running import Running
from .proof_source import Source
from .proof_stretches import Finding
from .proof_written import NotProved, Written
from .runtime import Runtime


@on_out_of_memory("the example's batch size")
@measuring
def verify_onnx(
    model: Model,
    example_inputs: Inputs,
    path: PathLike,
    *,
    runtime: str = "onnxruntime",
    float_model: Model = None,
    processor: str = "any",
) -> Parity:
    """Check that the file says what the source does, and that the runtime computes that.

    There is a row for each layer, and one for any other place that is wrong. With `float_model`,
    the summary also has the file's accuracy against it, and its speed-up over the float file.
    The file runs on this machine, unless it will be served on another kind of `processor`.
    """
    check_processor(processor)
    if (target := runtimes.named(runtime)).session.device == "cpu":
        target.session.imported()
    example = (file := File(Path(path))).in_order(example_inputs)
    plain = None if float_model is None else source_of(float_model)
    return prove(Source(source_of(model), example), file, target, processor, plain)


@measuring
def prove(
    source: Source, file: File, target: Runtime, processor: str, float_model: Model
) -> Parity:
    """`float_model` may be a program that holds for the source's example, or `None`."""
    runtime, obstacle = target.name, why_not_here(target, processor)
    written, cause = Written(source, file), ""
    try:
        written.check()
    except NotProved as reason:
        cause = f"not proved: {reason}"
    if objections := target.objections(file.model):
        cause = cause or f"{runtime} would not load it: {objections[0]}"
    outputs, integers, running, larger = written.outputs, None, None, None
    if not obstacle and not cause:
        session = target.session(file.path, inspected=True)
        outputs = session.run(source.inputs)
        integers = session.integer_layers(file.layers)
        is_written_right = not written.faults and all(x.ok for x in written.findings)
        larger = doubtful_batch(source, file, session, outputs) if is_written_right else None
        del session
        if is_written_right:
            running = Running(written, target, outputs)
    rows = _rows(written, running, target, integers, is_mapped=bool(written.outputs))
    if failed := next((row for row in rows if not row["ok"]), None):
        lead = "not proved: " * failed["note"].startswith("not proved")
        cause = cause or f"{lead}{failed['name']}: {failed['note'].removeprefix(lead)}"
    cause = cause or (running.cause if running else "")
    if not cause and larger and not (proof := prove(larger, file, target, processor, None)):
        rows, cause = proof.rows, f"on a larger batch, {proof.summary['cause']}"
    limit = running.allowance.least if running else 0.0
    summary: dict[str, Any] = {
        "runtime": f"{runtime}, by its rules alone: {obstacle}" if obstacle else runtime,
        **source.figures(outputs, source.outputs).summary(),
        "least_sqnr": -20 * math.log10(limit) if limit else None,
        "integer_layers": sum(bool(row["integer"]) for row in rows),
    }
    if float_model is not None:
        plain = program_of(float_model, source.example, audited=True)
        expected = call(source_of(plain), source.example, plain.tape)
        summary |= source.figures(outputs, expected).summary("_vs_float")
        if integers is not None:
            summary |= speed_against(plain, source.example, source.inputs, file.path, target)
    return Parity(rows, source.program.skipped, **summary, cause=cause, ok=not cause)


def _rows(
    written: Written,
    running: Running | None,
    runtime: Runtime,
    integers: set[ir.Node] | None,
    is_mapped: bool,
) -> list[Row]:
    """In the order in which the source computes them."""
    program, rows = written.source.program, dict[str, Row]()

    def row(name: str, kind: str, **facts: Any) -> Row:
        blank = {"bits": None, "integer": None, "steps": None, "ok": True, "note": ""}
        return rows.setdefault(name, {"name": name, "kind": kind, **blank, **facts})

    def fail(found: Row, note: str) -> None:
        found.update({"ok": False, "note": note} if found["ok"] else {})

    for name, match in program.matches.items():
        layer, grid = written.layers.get(name), match.layer.grid
        why = _why_float(layer, runtime, integers) if layer else ""
        row(name, match.node.kind, bits=grid and grid.bits, integer=bool(layer) and not why)
        rows[name].update(note=why if program.quantizers else "", ok=is_mapped)
    for name, (kind, note) in written.faults.items():
        fail(row(name, kind), note)
    for finding in written.findings:
        place = _place(finding, finding.is_layer)
        _measure(rows.get(place), finding)
        if not finding.ok:
            fail(row(place, finding.kind, steps=finding.steps), _differs(finding))
    for finding in running.findings if running else ():
        assert running is not None
        place = _place(finding, True)
        _measure(rows.get(place), finding)
        if not finding.ok:
            fail(row(place, finding.kind, steps=finding.steps), running.cause)
        elif place in running.lowered and place in rows:
            rows[place]["note"] = "the runtime lowers its precision"
    order = {name: match.node.index for name, match in program.matches.items()}
    order |= {x.name: x.sites[0].node.index for x in program.quantizers.values()}
    order |= {node.name: node.index for node in program.tape.nodes}
    order |= {path: x.start for path, x in program.tape.calls.items() if path not in order}
    return sorted(rows.values(), key=lambda row: order.get(row["name"], math.inf))


def _place(finding: Finding, blames_layer: bool) -> str:
    return finding.layer if blames_layer and finding.layer else finding.name


def _measure(row: Row | None, finding: Finding) -> None:
    if row is not None:
        row["steps"] = max(row["steps"] or 0.0, finding.steps)


def _differs(finding: Finding) -> str:
    where = "in it" if finding.is_layer else "just before it"
    return f"the file computes something else than the source {where}. It is of another model"


def _why_float(layer: ir.Node, runtime: Runtime, integers: set[ir.Node] | None) -> str:
    """By what the runtime did, or by its rules if it did not run."""
    if integers is not None and layer in integers:
        return ""
    if op_of(layer.inputs[1]) in ("", "Constant", "Transpose"):
        return "it runs in float: its weight is not quantized"
    why = runtime.why_float(layer) or (
        "" if integers is None else f"{runtime.name} did not fuse it"
    )
    return why and f"it runs in float: {why}"
