"""`ship`: quantize, retarget, recover, export, prove and time."""

import os
import sys
from html import escape
from pathlib import Path
from typing import Any

from ..analysis import page
from ..analysis.outputs import outputs_of
from ..analysis.samples import Batch, Side
from ..analysis.workspace import Workspace
from ..deploy import runtimes
from ..deploy.proof_file import File
from ..deploy.proof_source import Source
from ..deploy.runtime import Runtime
from ..deploy.verify_onnx import prove
from ..errors import ExtractionError
from ..extract.extraction import program_without_branches
from ..optimize.calibrate import calibrated
from ..optimize.journal import Journal
from ..optimize.quantize import Quantization
from ..optimize.recover import Recovery
from ..optimize.retarget import report_of, retargeted
from ..optimize.targets import chosen_target
from ..report import Report, Row
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from . import outputs
from .job import Job
from .quantize import quantize_for_runtimes


class Shipment(Report):
    """It prints as a short verdict. Its rows are the changes that were made."""

    def __repr__(self) -> str:
        return "\n".join(f"{key + ':':<10}{line}" for key, line in self.verdict().items())

    def verdict(self) -> dict[str, str]:
        facts = self.summary
        expected, least = facts["score_after"], facts["score_at_least"]
        if facts["target"].startswith("agreement"):
            (low, high), count = facts["agreement_interval"], facts["agreement_count"]
            accuracy = f"{expected:.1%} agreement with float, and at least {least:.1%}"
            counted = (
                f"{round(facts['agreement'] * count):,} of {count:,} agree "
                f"(95% interval {low:.0%} to {high:.0%})"
            )
        else:
            accuracy = f"{expected:.1f} dB against float, and at least {least:.1f}"
            counted = f"{facts['samples_measured']:,} samples"
        size, float_size = facts["bytes"] / 1e6, facts["float_bytes"] / 1e6
        reached = "reached" if facts["reached"] else f"MISSED: {facts['obstacle']}"
        return {
            "file": facts["file"],
            "target": f"{facts['target']}, {reached}",
            "accuracy": f"expect {accuracy}",
            "counted": f"{counted}, on {facts['measured_on']}",
            "speed": facts["speed"],
            "size": f"{size:.3g} MB, against {float_size:.3g} MB of float weights",
            "proof": f"proved in {facts['runtime']}"
            if facts["proved"]
            else f"FAILED: {facts['cause']}",
        }


def ship(job: Job) -> Shipment:
    options, runtime = job.options, runtimes.named(job.runtime())
    _check(job)
    workspace = Workspace(job.model, options.quantized and job.quantized, without_branches=True)
    model, reports = _tuned(workspace, job, runtime)
    _say("Writing the file, and proving it")
    outputs.write_onnx(program := program_without_branches(model, job.example), job)
    source, reference = Source(program, job.example), workspace.reference(job.example)
    reports["proof"] = prove(source, File(options.output), runtime, options.processor, reference)
    shipment = _shipment(job, reports)
    if options.html:
        page.save(_page(shipment, reports), outputs.in_its_folder(options.html))
    return shipment


@on_out_of_memory("--batch-size")
@measuring
def _tuned(workspace: Workspace, job: Job, runtime: Runtime) -> tuple[Any, dict[str, Report]]:
    """Nothing is fitted on the samples that judge, not even the toolkit's ranges."""
    options, progress = job.options, os.isatty(2)
    make_target = chosen_target(options.agreement, options.output_sqnr, None, None)
    validation = options.validation_data and job.batches_of(options.validation_data)
    with workspace.loaded(job.batches, validation, None, [Side.JUDGE, Side.CHOOSE]):
        if options.quantize == "int8":
            workspace.adopt(job.model)
        elif options.quantize:
            fit = workspace.samples.on(Side.FIT)
            workspace.adopt(quantize_for_runtimes(job.model, fit, options.quantize, _loaded))
        facts = {"runtime": runtime.name, "processor": options.processor}
        aims = [options.agreement, options.output_sqnr]
        journal = Journal(options.resume, workspace, targets=aims, **facts)
        _say(f"Placing the quantizers for {runtime.name}")
        start, fusion = workspace.start, runtime.fusion_on(options.processor)
        if options.quantize == "w4a8":
            start, _ = calibrated(workspace, start, ["ranges"], None, journal, progress)
        if options.quantize == "int8":
            placed, rows = (
                Quantization(workspace, runtime.name, fusion, 8).run(progress),
                list[Row](),
            )
        else:
            placed, rows = retargeted(workspace, start, runtime.name, fusion, progress)
        report = report_of(workspace, rows, *map(workspace.replaying, (start, placed)), **facts)
        _say("Recovering the accuracy")
        recovery = Recovery(workspace, placed, make_target(workspace), runtime.name, progress)
        model = recovery.finish(workspace.model(recovery.run(journal)))
    return model, {"retarget": report, "recover": model.recovery_report}


def _loaded(batch: Batch) -> Any:
    return batch.load()


def _check(job: Job) -> None:
    options = job.options
    if options.quantize == "int4":
        raise ExtractionError("ship needs --quantize int8 or w4a8. For int4 weights, use export.")
    if options.output.suffix.lower() != ".onnx":
        raise ExtractionError("ship writes ONNX. Name --output like model.onnx.")
    job.check_twins()
    job.check_data()
    job.dynamic_axes  # noqa: B018 (It is checked as it is made.)
    results = outputs_of(job.recorded.tape).values()
    has_classes = any(
        x.is_logits or not x.node.dtype.is_floating_point for x in results if x.node.dtype
    )
    if options.agreement is not None and not has_classes:
        raise ExtractionError("The model has no class scores to agree on. Use --output-sqnr.")


def _shipment(job: Job, reports: dict[str, Report]) -> Shipment:
    recovery, proof, file = reports["recover"].summary, reports["proof"].summary, job.options.output
    kept = ("target", "reached", "obstacle", "score_after", "score_at_least", "measured_on")
    summary = {"file": str(file), "runtime": proof["runtime"]}
    summary |= {key: recovery[key] for key in (*kept, "samples_measured")}
    figures = (key for key in recovery if key.endswith("_after") and key not in kept)
    summary |= {key.removesuffix("_after"): recovery[key] for key in figures}
    summary |= {key: proof.get(key) for key in ("ms", "float_ms", "speedup", "integer_layers")}
    summary["speed"] = proof.get("speed", "not measured, as the runtime did not run the file")
    summary["bytes"] = sum(x.stat().st_size for x in (file, Path(f"{file}.data")) if x.exists())
    summary["float_bytes"] = sum(x.nbytes for x in job.model.parameters())
    summary |= {"proved": proof["ok"], "cause": proof["cause"]}
    summary["steps"] = {name: report.to_dict() for name, report in reports.items()}
    rows = [
        {"step": step, **{key: row[key] for key in ("name", "label", "change")}}
        for step in ("retarget", "recover")
        for row in reports[step]
    ]
    return Shipment(rows, **summary, ok=proof["ok"] and recovery["reached"])


def _page(shipment: Shipment, reports: dict[str, Report]) -> str:
    lines = (f"<b>{key.capitalize()}:</b> {escape(x)}" for key, x in shipment.verdict().items())
    parts = [f'<p class="verdict {"good" if shipment else "poor"}">{"<br>".join(lines)}</p>']
    for title, report in reports.items():
        table = page.table(report.rows) if report.rows else "<p>Nothing had to change.</p>"
        parts.append(f"<h2>{title.capitalize()}</h2>{table}")
    return page.document("Shipped model", parts)


def _say(step: str) -> None:
    print(f"{step}...", file=sys.stderr)
