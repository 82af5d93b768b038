"""Arguments and output that all the benchmarks share."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import subgraph_extract as se
from subgraph_extract.cli.images import ImageFolder
from subgraph_extract.cli.job import resolve_device
from subgraph_extract.speed.profile import environment as machine_of

WEIGHTS: dict[str, str] = {}
"""For each pretrained model that was asked for, where its weights came from."""


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", type=_device, default="auto", help="cpu, cuda or auto")
    result.add_argument("--quick", action="store_true", help="tiny models, and no download")
    result.add_argument(
        "--output", type=Path, default=Path("benchmark-results"), help="a folder for the results"
    )
    return result


def _device(name: str) -> torch.device:
    if name == torch._C._get_privateuse1_backend_name():  # An accelerator from outside torch.
        return torch.device(name, 0)
    try:
        return resolve_device(name)
    except se.ExtractionError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def publish(name: str, reports: dict[str, se.Report], args: argparse.Namespace) -> None:
    """Print the tables, and write them as JSON beside the hardware and versions."""
    for title, report in reports.items():
        print(f"\n== {title}\n{report}")
    facts = environment(args.device)
    hardware = facts["hardware"]
    print(f"\nDevice: {args.device}, {hardware['gpu'] or hardware['cpu']}")
    for model, origin in WEIGHTS.items():
        print(f"Weights of {model}: {origin}")
    results = {title: report.to_dict() for title, report in reports.items()}
    args.output.mkdir(parents=True, exist_ok=True)
    path = args.output / f"{name}.json"
    path.write_text(json.dumps({"version": 1, **facts, "results": results}, indent=2))
    print(f"\nWrote {path}", file=sys.stderr)


def environment(device: torch.device) -> dict[str, Any]:
    processor = machine_of(torch.device("cpu"))["machine"]
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    versions = {"python": platform.python_version()}
    for package in (
        "subgraph-extract",
        "torch",
        "nncf",
        "onnxruntime",
        "openvino",
        "timm",
        "torchvision",
        "transformers",
    ):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    hardware = {
        "device": str(device),
        "cpu": processor,
        "threads": torch.get_num_threads(),
        "gpu": gpu,
    }
    return {"hardware": hardware, "versions": versions, "weights": WEIGHTS}


def add_images(parser: argparse.ArgumentParser) -> None:
    what = "holds calibration/ and evaluation/, with files named CLASS.jpg"
    parser.add_argument("--images", type=Path, required=True, help=what)


def images(
    args: argparse.Namespace, part: str, count: int, size: int
) -> tuple[list[Tensor], Tensor]:
    """The first by name, in batches of 8, and their labels."""
    try:
        folder = ImageFolder(args.images / part, (3, size, size))
    except se.ExtractionError as error:
        sys.exit(str(error))
    stems = [path.stem for path in folder.paths[:count]]
    stacked = torch.stack([folder[index] for index in range(len(stems))]).to(args.device)
    return list(stacked.split(8)), torch.tensor([int(s) if s.isdigit() else -1 for s in stems])


def sentences(args: argparse.Namespace, part: str, count: int, model: str) -> list[Any]:
    """The first, in batches of 8 that are padded to their longest."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    lines = lines_of(args, part, count)
    options = {"padding": True, "truncation": True, "max_length": 128, "return_tensors": "pt"}
    return [dict(tokenizer(lines[n : n + 8], **options)) for n in range(0, len(lines), 8)]


def lines_of(args: argparse.Namespace, part: str, count: int) -> list[str]:
    content = (args.text / f"{part}.txt").read_text(encoding="utf-8")
    return [" ".join(line.split()) for line in content.split(" . ") if len(line) > 60][:count]


def timed(work: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work(*args, **kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start
