"""What `calibrate` and `allocate_bits` gain, and cost, on NNCF-quantized image models."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

import subgraph_extract as se
from examples.models import encoder_decoder
from examples.reconstruct_block import reconstruct
from subgraph_extract.cli.quantize import quantize
from subgraph_extract.optimize import STEPS

from . import common, models, recipes

RUNS = [
    *(f"resnet18:{setting}" for setting in recipes.LOW_BITS),
    "resnet18:mixed",
    "resnet18:int8",
    "resnet50:w4a8",
    "vit:w4a8",
    "decoder:w4a8",
]


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    common.add_images(parser)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--scored", type=int, default=512, help="how many images to score on")
    parser.add_argument("--default-steps", action="store_true", help="add a row for those")
    parser.add_argument(
        "--blockwise", type=int, metavar="STEPS", help="add a row for examples/reconstruct_block.py"
    )
    args = parser.parse_args(argv)
    size = 32 if args.quick else 224
    data, _ = common.images(args, "calibration", 128, size)
    images, labels = common.images(args, "evaluation", args.scored, size)
    subject = functools.cache(lambda name: Subject(name, data, images, labels, args.quick))
    reports = {}
    for run in ["decoder:w4a8"] if args.quick else args.runs:
        name, setting = run.split(":")
        reports[run] = subject(name).measure(setting, args.default_steps, args.blockwise)
        print(f"{run}\n{reports[run]}", file=sys.stderr)
    common.publish("calibration", reports, args)


class Subject:
    def __init__(
        self, name: str, data: list[Tensor], images: list[Tensor], labels: Tensor, quick: bool
    ) -> None:
        if name == "decoder":
            model = trained_decoder(data, 2 if quick else 400)
        elif name == "vit":
            model = recipes.Logits(recipes.from_hub("google/vit-base-patch16-224"))
            data, images = (
                [models.from_imagenet_to_unit(x) for x in part] for part in (data, images)
            )
        else:
            model = models.pretrained(name)
        self.name, self.model = name, model.to(data[0].device)
        self.data, self.images, self.labels = data, images, labels
        self.truth = self.outputs(model)

    @torch.no_grad()
    def outputs(self, model: nn.Module) -> Tensor:
        return torch.cat([model(x) for x in self.images]).cpu()

    @functools.cached_property
    def four_bit(self) -> nn.Module:
        return recipes.four_bit(self.model, self.data)

    def quantized(self, setting: str) -> nn.Module:
        if setting == "int8":
            return quantize(self.model, self.data, "int8")
        if self.name == "vit":
            return recipes.transformer(self.model, self.data[:4], bits=4)
        if self.name != "resnet18":
            return self.four_bit
        return recipes.low_bit_resnet(self.four_bit, "w3a8" if setting == "mixed" else setting)

    def measure(self, setting: str, default_steps: bool, blockwise: int | None) -> se.Report:
        """A pass is one run of the quantized model over the calibration images."""
        quantized, summary = self.quantized(setting), {}
        outputs, seconds = common.timed(self.outputs, quantized)
        one_pass = seconds * len(self.data) / len(self.images)
        rows = [self.row("float", self.truth), self.row("NNCF, uncorrected", outputs)]
        if setting == "mixed":
            average = average_bits(se.trace(quantized, self.data[0]))
            quantized, seconds = common.timed(
                se.allocate_bits, self.model, quantized, self.data, average_bits=average
            )
            report = quantized.allocation_report
            summary = {**report.summary, "bits": str([row["bits"] for row in report])}
            summary["passes_to_allocate"] = seconds / one_pass
        for steps in [STEPS[2:], STEPS] if default_steps else [STEPS]:
            better, seconds = common.timed(
                se.calibrate, self.model, quantized, self.data, steps=steps
            )
            rows.append(self.row(", ".join(steps), self.outputs(better), seconds / one_pass))
        if blockwise:
            better, seconds = common.timed(reconstruct, self.model, quantized, self.data, blockwise)
            rows.append(self.row("block-wise", self.outputs(better), seconds / one_pass))
        return se.Report(rows, seconds_per_pass=one_pass, **summary)

    def row(self, name: str, outputs: Tensor, passes: float | None = None) -> dict[str, Any]:
        def percent(wanted: Tensor) -> float | None:
            return (
                100 * float((outputs.argmax(1) == wanted).float().mean())
                if outputs.dim() == 2
                else None
            )

        scores = {"top1": percent(self.labels), "agreement": percent(self.truth.argmax(1))}
        return {
            "name": name,
            **scores,
            "sqnr": recipes.centred_sqnr(outputs, self.truth),
            "passes": passes,
        }


def average_bits(graph: se.Graph) -> float:
    sizes = [(torch.Size(layer.weight_shape).numel(), layer.grid.bits) for layer in graph.layers]
    return sum(size * bits for size, bits in sizes) / sum(size for size, _ in sizes)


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


if __name__ == "__main__":
    main()
