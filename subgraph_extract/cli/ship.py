"""`ship`: quantize, retarget, recover, export, prove and time."""

from __future__ import annotations

import os
import sys
from html import escape
from pathlib import Path
from typing import Any

from ..analysis import page
from ..analysis.outputs import outputs_of
from ..deploy.verify_onnx import verify_onnx
from ..errors import ExtractionError
from ..extract.extraction import program_of
from ..optimize.recover import recover
from ..optimize.retarget import retarget
from ..report import Report
from . import outputs
from .job import Job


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
    options, runtime = job.options, job.runtime()
    _check(job)
    reference, quantized = job.twins()
    target: Any = {"runtime": runtime, "processor": options.processor}
    progress = os.isatty(2)
    _say(f"Placing the quantizers for {runtime}")
    placed: Any = retarget(
        reference, quantized, job.batches, timed=False, progress=progress, **target
    )
    _say("Recovering the accuracy")
    model: Any = recover(
        reference,
        placed,
        job.batches,
        agreement=options.agreement,
        output_sqnr=options.output_sqnr,
        validation_data=options.validation_data and job.batches_of(options.validation_data),
        resume=options.resume,
        runtime=runtime,
        progress=progress,
    )
    _say("Writing the file, and proving it")
    outputs.write_onnx(model, job)
    proof = verify_onnx(model, job.example, options.output, float_model=reference, **target)
    reports = {"retarget": placed.retarget_report, "recover": model.recovery_report, "proof": proof}
    shipment = _shipment(job, reports)
    if options.html:
        page.save(_page(shipment, reports), outputs.in_its_folder(options.html))
    return shipment


def _check(job: Job) -> None:
    options = job.options
    if options.quantize == "int4":
        raise ExtractionError("ship needs --quantize int8 or w4a8. For int4 weights, use export.")
    if options.output.suffix.lower() != ".onnx":
        raise ExtractionError("ship writes ONNX. Name --output like model.onnx.")
    job.check_twins()
    job.check_data()
    job.dynamic_axes  # noqa: B018 (It is checked as it is made.)
    results = outputs_of(program_of(job.model, job.example).tape).values()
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
    summary |= {
        k.removesuffix("_after"): x
        for k, x in recovery.items()
        if k.endswith("_after") and k not in kept
    }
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
