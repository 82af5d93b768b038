"""What `calibrate` gains, and costs, on NNCF-quantized models."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import subgraph_extract as se
from examples.models import encoder_decoder
from subgraph_extract.analysis.sqnr import SQNRMeter
from subgraph_extract.cli.images import ImageFolder
from subgraph_extract.cli.quantize import quantize

from . import common
from .models import pretrained

RUNS = ["resnet18:w4a8", "resnet50:w4a8", "decoder:w4a8", "resnet18:int8"]
BATCH = 8


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument(
        "--images",
        type=Path,
        required=True,
        help="holds calibration/ and evaluation/, with files named CLASS.jpg",
    )
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    args = parser.parse_args(argv)
    size = 32 if args.quick else 224
    try:
        data, _ = load(args.images / "calibration", 128, size, args.device)
        images, labels = load(args.images / "evaluation", 512, size, args.device)
    except se.ExtractionError as error:
        parser.error(str(error))
    reports = {}
    for run in ["decoder:w4a8"] if args.quick else args.runs:
        name, scheme = run.split(":")
        model = (
            trained_decoder(data, 2 if args.quick else 400)
            if name == "decoder"
            else pretrained(name)
        )
        reports[run] = measure(model.to(args.device), scheme, data, images, labels)
    common.publish("calibration", reports, args)


def load(folder: Path, count: int, size: int, device: torch.device) -> tuple[list[Tensor], Tensor]:
    images = ImageFolder(folder, (3, size, size))
    stems = [path.stem for path in images.paths[:count]]
    stacked = torch.stack([images[index] for index in range(len(stems))]).to(device)
    return list(stacked.split(BATCH)), torch.tensor([int(s) if s.isdigit() else -1 for s in stems])


def trained_decoder(data: list[Tensor], steps: int) -> nn.Module:
    """An autoencoder, trained on corners of the calibration images."""
    model = encoder_decoder(32).to(data[0].device).train()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps):
        x = data[step % len(data)].roll(37 * step, 3)[..., :96, :64]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def measure(
    model: nn.Module, scheme: str, data: list[Tensor], images: list[Tensor], labels: Tensor
) -> se.Report:
    truth = torch.cat([model(x) for x in images]).cpu()

    def row(name: str, candidate: nn.Module, seconds: float | None = None) -> dict[str, Any]:
        outputs, noise = torch.cat([candidate(x) for x in images]).cpu(), SQNRMeter()
        noise.add(outputs, truth)
        scores = [
            100 * float((outputs.argmax(1) == wanted).float().mean()) if truth.dim() == 2 else None
            for wanted in (labels, truth.argmax(1))
        ]
        passes = seconds and seconds / one_pass
        return {
            "name": name,
            "top1": scores[0],
            "agreement": scores[1],
            "sqnr": noise.sqnr,
            "seconds": seconds,
            "passes": passes,
        }

    quantized = quantize(model, data, scheme)
    one_pass = sorted(timed(lambda: [quantized(x) for x in data])[1] for _ in range(3))[1]
    rows = [row("float", model), row("NNCF, uncorrected", quantized)]
    rows.append(
        row(
            "NNCF, fast bias correction",
            quantize(model, data, scheme, disable_bias_correction=False),
        )
    )
    if truth.dim() > 2:
        with se.nncf.plugin():
            rows.append(
                row(
                    "the same, with the plug-in",
                    quantize(model, data, scheme, disable_bias_correction=False),
                )
            )
    rows.append(row("calibrate", *timed(lambda: se.calibrate(model, quantized, data))))
    return se.Report(rows, seconds_per_pass=one_pass)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


if __name__ == "__main__":
    main()
