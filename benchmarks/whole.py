"""How fast `accelerate` makes whole models, beside the source and the runtimes called directly."""

from __future__ import annotations

import argparse
import copy
import functools
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import subgraph_extract as se
from examples.models import encoder_decoder
from subgraph_extract.analysis.sqnr import SQNRMeter
from subgraph_extract.support.timing import race

from . import common, models
from .peers import RUNTIMES

MAIN_RUNS = ["resnet50:1", "mobilenetv3_small_100:1"]
RUNS = [*MAIN_RUNS, "resnet50:16", "vit_tiny_patch16_224:1"]


def main(argv: list[str] | None = None) -> None:
    add_arguments(parser := common.parser(__doc__), RUNS)
    args = parser.parse_args(argv)
    common.publish("whole", run(args), args)


def add_arguments(parser: argparse.ArgumentParser, runs: list[str]) -> None:
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=runs, help="whole models")
    parser.add_argument("--compile", action="store_true", help="let Inductor compete too")
    parser.add_argument("--images", type=Path, help="as for calibration; by default, noise")


def run(args: argparse.Namespace) -> dict[str, se.Report]:
    reports = {}
    runs = [x for x in args.runs if common.installed("timm") or x.startswith("resnet50")]
    for chosen in ["decoder:1"] if args.quick else runs:
        name, batch = chosen.split(":")
        model = encoder_decoder(4) if args.quick else models.pretrained(name)
        size = 16 if args.quick else 224
        x = torch.randn(16, 3, size, size)
        if args.images:
            x = torch.cat(common.images(args, "calibration", 16, size)[0]).cpu()
        sources = {"float": model}
        if common.installed("nncf"):
            sources["int8"] = models.seven_bit(model, x, transformer="vit" in name)
        for kind, source in sources.items():
            title = f"{name}, {kind}, batch {batch}"
            reports[title] = measure(
                source.to(args.device), model, x[: int(batch)].to(args.device), args
            )
            print(f"{title}\n{reports[title]}", file=sys.stderr)
    return reports


@torch.no_grad()
def measure(source: nn.Module, floats: nn.Module, x: Tensor, args: argparse.Namespace) -> se.Report:
    calls: dict[str, Any] = {"source": source, "accelerate": se.accelerate(source, x)}
    calls["accelerate, frozen"] = se.accelerate(source, x, frozen=True)
    if x.is_cuda:  # What a user would pick instead.
        half = torch.compile(copy.deepcopy(floats).to(x.device).half(), mode="reduce-overhead")
        calls["float model, float16 torch.compile"] = lambda x: half(x.half()).float()
    if args.compile:
        calls["accelerate, compile"] = se.accelerate(source, x, compile=True)
    if x.is_cpu and all(map(common.installed, RUNTIMES)):
        calls["accelerate, runtimes"] = se.accelerate(source, x, runtimes=True)
        calls["accelerate, runtimes, frozen"] = se.accelerate(source, x, runtimes=True, frozen=True)
        with tempfile.TemporaryDirectory() as folder:
            se.export_onnx(source, x, path := Path(folder, "model.onnx"), signed=False)
            for name, kind in RUNTIMES.items():
                session = kind(path, torch.get_num_threads(), [x.shape])
                calls[f"{name}, directly"] = lambda x, session=session: session.run([x])[0]
    works = {name: functools.partial(call, x) for name, call in calls.items()}
    timings = race(works, x.device, 2 if args.quick else 31, patience=20, settle=True)
    truth = source(x)
    return se.Report(
        {
            "name": name,
            "backend": getattr(calls[name], "backend", None),
            "ms": timing.median * 1e3,
            "spread_ms": timing.spread * 1e3,
            "speedup": timings["source"].median / timing.median,
            "sqnr": sqnr(works[name](), truth),
        }
        for name, timing in timings.items()
    )


def sqnr(actual: Tensor, expected: Tensor) -> float:
    meter = SQNRMeter()
    meter.add(actual, expected)
    return meter.sqnr


if __name__ == "__main__":
    main()
