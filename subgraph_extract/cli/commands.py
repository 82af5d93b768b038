"""The commands. Each returns the report to print."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from ..analysis.capture import capture
from ..analysis.compare import compare
from ..analysis.sensitivity import sensitivity
from ..analysis.verify import verify
from ..errors import ExtractionError
from ..extract.block import Block
from ..extract.build import build_block
from ..extract.checkpoints import write_checkpoint
from ..extract.extraction import extract_model, layer_report, program_of
from ..ir.names import pick_layers
from ..optimize.allocate import allocate_bits
from ..optimize.calibrate import calibrate
from ..report import Report
from ..speed.profile import profile_of
from ..support import ranks
from . import outputs
from .job import Job
from .quantize import explaining_missing_nvcc


@explaining_missing_nvcc()
def run(options: argparse.Namespace) -> Report | None:
    """Under `torchrun`, all ranks calibrate, and the first does everything else alone."""
    job, first = Job(options), os.environ.get("RANK", "0") == "0" or not _launched()
    if options.command == "calibrate":
        with _process_group(job.device):
            report = _calibrate(job)
        return report if first else None
    commands = {
        "list": _list,
        "extract": _extract,
        "verify": _verify,
        "compare": _compare,
        "sensitivity": _sensitivity,
        "quantize": _quantize,
        "retarget": _retarget,
        "export": _export,
        "ship": _ship,
        "profile": _profile,
    }
    return commands[options.command](job) if first else None


def _list(job: Job) -> Report:
    return layer_report(program_of(job.subject, job.example))


def _extract(job: Job) -> Report:
    options = job.options
    blocks, skipped = _blocks(job) if options.layers or not options.region else ({}, {})
    items = {name: outputs.block_item(block) for name, block in blocks.items()}
    if options.region:
        program = program_of(job.subject, job.example, audited=True)
        captured = next(capture(job.subject, [job.example], options.region))
        for path in options.region:
            region = extract_model(program, [path], [path], batchnorm=options.batchnorm)
            items[path] = outputs.region_item(region, *captured[path])
    return outputs.write_modules(items, skipped, options)


def _verify(job: Job) -> Report:
    return verify(job.subject, job.example, batchnorm=job.options.batchnorm, blocks=_blocks(job)[0])


def _profile(job: Job) -> Report:
    options, (blocks, _) = job.options, _blocks(job)
    if (baseline := options.baseline and Report.load(options.baseline)) is not None:
        left_out = program_of(job.subject, job.example).matches.keys() - blocks.keys()
        baseline.rows = [row for row in baseline if row.get("name") not in left_out]
    parity = verify(job.subject, job.example, batchnorm=options.batchnorm, blocks=blocks)
    return profile_of(parity, blocks, options.batchnorm, options.tolerance, baseline)


def _compare(job: Job) -> Report:
    options = job.options
    report = compare(*job.twins(), _shown(job, "Comparing"))
    if options.sort:
        report = report.sorted(options.sort, descending=options.sort == "mean_shift")
    if options.html:
        has_quantizers = program_of(job.quantized, job.example).quantizers
        blame = sensitivity(*job.twins(), _shown(job, "Probing")) if has_quantizers else None
        report.save_html(outputs.in_its_folder(options.html), blame)
    return report


def _sensitivity(job: Job) -> Report:
    options = job.options
    report = sensitivity(*job.twins(), _shown(job, "Probing"))
    if options.html:
        report.save_html(outputs.in_its_folder(options.html))
    return report


def _export(job: Job) -> Report:
    from ..deploy.verify_onnx import verify_onnx

    options, runtime = job.options, job.runtime()
    flags = {"int4": options.no_int4, "signed": options.unsigned}
    types = {key: False for key, is_off in flags.items() if is_off}
    outputs.write_onnx(job.quantized, job, batchnorm=options.batchnorm, **types)
    target: Any = {"runtime": runtime, "processor": options.processor}
    if not options.quantize:
        return verify_onnx(job.quantized, job.example, options.output, **target)
    proof = verify_onnx(job.quantized, job.example, options.output, float_model=job.model, **target)
    proof.summary["measured_on"] = (
        "the example, which may be fitted. Only the figures _vs_float say what quantizing cost"
    )
    return proof


def _quantize(job: Job) -> Report:
    _check_is_a_checkpoint(job)
    model = job.quantized_for_its_runtime(job.options.weight_bits)
    write_checkpoint(model, outputs.in_its_folder(job.options.output))
    return model.quantization_report


def _check_is_a_checkpoint(job: Job) -> None:
    if job.options.output.suffix.lower() in (".pt2", ".onnx"):
        raise ExtractionError(
            f"{job.options.command} writes a checkpoint. Name it like int8.safetensors, and pass "
            "that to export as --quantized."
        )


def _retarget(job: Job) -> Report:
    from ..optimize.retarget import retarget

    _check_is_a_checkpoint(job)
    target: Any = {"runtime": job.runtime(), "processor": job.options.processor}
    model: Any = retarget(*job.twins(), job.batches, progress=os.isatty(2), **target)
    write_checkpoint(model, outputs.in_its_folder(job.options.output))
    return model.retarget_report


def _ship(job: Job) -> Report:
    from .ship import run_ship

    return run_ship(job)


def _shown(job: Job, title: str) -> Any:
    return tqdm(job.batches, title, unit="batch", disable=None)


def _calibrate(job: Job) -> Report:
    options = job.options
    reference, quantized = job.twins()
    exported = isinstance(quantized, torch.fx.GraphModule)
    if exported != (options.output.suffix == ".pt2"):
        raise ExtractionError(
            "--output must end in .pt2 when the quantized model is an exported one, and only then."
        )
    shared: Any = {"memory_budget": options.memory_budget * 2**20, "progress": os.isatty(2)}
    validation = options.validation_data and job.batches_of(options.validation_data).share()
    allocation = None
    if options.average_bits is not None:
        choices = {"choices": options.bit_choices} if options.bit_choices else {}
        quantized = allocate_bits(
            reference,
            quantized,
            job.batches.share(),
            average_bits=options.average_bits,
            **choices,
            **shared,
        )
        allocation = quantized.allocation_report
    model = calibrate(
        reference,
        quantized,
        job.batches.share(),
        steps=options.steps,
        layers=options.layers,
        validation_data=validation,
        resume=options.resume,
        **shared,
    )
    if ranks.rank() == 0 and exported:
        outputs.write_program(model, job.example, outputs.in_its_folder(options.output))
    elif ranks.rank() == 0:
        write_checkpoint(model, outputs.in_its_folder(options.output), job.group_size, job.example)
    report = model.calibration_report
    if allocation is not None:
        bits = {row["name"]: row["bits"] for row in allocation}
        report.rows = [
            {"name": row["name"], "bits": bits.get(row["name"]), **row} for row in report
        ]
        report.summary |= allocation.summary
    return report


def _blocks(job: Job) -> tuple[dict[str, Block], dict[str, str]]:
    program, options = program_of(job.subject, job.example), job.options
    names = program.matches.keys()
    chosen = pick_layers(names, options.layers, program.skipped) if options.layers else names
    matches = (match for name, match in program.matches.items() if name in chosen)
    return {match.name: build_block(match, options.batchnorm) for match in matches}, program.skipped


def _launched() -> bool:
    return "MASTER_ADDR" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextlib.contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _launched() and not dist.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        yield
