"""`retarget` and then `calibrate`, beside the float file and the runtime's own quantizer.

Files are timed on one thread, and every one of ours is proved.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import subgraph_extract as se
from examples.models import UNet

from . import common, contest, models, peers, recipes

TEXT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RUNS = [
    *(f"{name}:onnxruntime" for name in ("mobilenetv2_100", "detector", "unet", "distilbert")),
    *(f"{name}:openvino" for name in ("mobilenetv2_100", "detector", "efficientnet_b0", "unet")),
    *(f"{name}:tensorrt" for name in ("mobilenetv2_100", "detector", "resnet18")),
]


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    common.add_images(parser := common.parser(__doc__))
    parser.add_argument("--text", type=Path, help="holds calibration.txt and evaluation.txt")
    parser.add_argument("--runs", nargs="+", default=RUNS, metavar="MODEL:RUNTIME")
    parser.add_argument("--scored", type=int, default=512, help="how many evaluation images")
    args, reports = parser.parse_args(argv), {}
    for run in ["unet:onnxruntime"] if args.quick else args.runs:
        name, runtime = run.split(":")
        if name == "distilbert" and args.text is None:
            print("distilbert needs --text, and is left out.", file=sys.stderr)
            continue
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            reports[run] = (text if name == "distilbert" else vision)(
                name, runtime, args, Path(folder)
            )
        print(f"{run}\n{reports[run]}", file=sys.stderr)
    common.publish("retargeting", reports, args)
    return 0 if all(reports.values()) else 1


def vision(name: str, runtime: str, args: argparse.Namespace, folder: Path) -> se.Report:
    size = 16 if args.quick else 224
    data = common.images(args, "calibration", 64, size)[0]
    unseen = common.images(
        args, "evaluation", args.scored if name not in ("detector", "unet") else 64, size
    )[0]
    torch.manual_seed(0)
    makers = {
        "detector": lambda: recipes.Detector(torch.cat(data[:2])),
        "unet": lambda: UNet(4 if args.quick else 16),
    }
    model = makers.get(name, lambda: models.pretrained(name))().eval()
    entrants = Entrants(model, recipes.int8_network(model, data), data, runtime, folder)
    if runtime == "onnxruntime":
        entrants.files["quantize_static"] = peers.quantize_static(entrants.files["float"], data)

    def accuracy(actual: Tensor, expected: Tensor) -> dict[str, float]:
        if name == "detector":  # Its scores, about their mean.
            actual, expected = (y[:, 4:] - expected[:, 4:].mean() for y in (actual, expected))
        figures = {"sqnr": recipes.centred_sqnr(actual, expected)}
        return figures | contest.agreement(actual, expected) if expected.dim() == 2 else figures

    return entrants.report(unseen, accuracy, {"speedup": data[0][:1]})


def text(name: str, runtime: str, args: argparse.Namespace, folder: Path) -> se.Report:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(TEXT).eval()

    def batches(part: str, count: int) -> list[dict[str, Tensor]]:
        content = (args.text / f"{part}.txt").read_text(encoding="utf-8")
        lines = [line for line in content.split(" . ") if len(line) > 60][:count]
        options = {"padding": "max_length", "max_length": 64, "truncation": True}
        encoded = tokenizer(lines, return_tensors="pt", return_token_type_ids=False, **options)
        return [{k: x[n : n + 4] for k, x in encoded.items()} for n in range(0, count, 4)]

    data = batches("calibration", 64)
    axes = {key: {0: "batch", 1: "length"} for key in data[0]}
    entrants = Entrants(
        model, recipes.transformer(model, data), data, runtime, folder, dynamic_axes=axes
    )
    se.export_onnx(model, data[0], plain := folder / "plain.onnx", dynamic_axes=axes)
    entrants.files |= peers.dynamic_files(plain)

    def accuracy(actual: Tensor, expected: Tensor) -> dict[str, float]:
        ours, theirs = actual.log_softmax(1), expected.log_softmax(1)
        return {"kl": float((theirs.exp() * (theirs - ours)).sum(1).mean())}

    timed = {"speedup_1x16": {k: x[:1, :16] for k, x in data[0].items()}, "speedup_4x64": data[0]}
    return entrants.report(batches("evaluation", 256), accuracy, timed)


class Entrants:
    def __init__(
        self,
        model: nn.Module,
        quantized: nn.Module,
        data: list[Any],
        runtime: str,
        folder: Path,
        **options: Any,
    ) -> None:
        self.model, self.runtime, self.files = model, runtime, dict[str, Path]()
        placed, self.seconds = common.timed(
            se.retarget, model, quantized, data, runtime=runtime, progress=False
        )
        self.ours = se.calibrate(model, placed, data, progress=False)
        written = {
            "float": (model, runtime),
            "NNCF's placement": (quantized, None),
            "retarget": (self.ours, runtime),
        }
        for number, (title, (source, target)) in enumerate(written.items()):
            self.files[title] = folder / f"{number}.onnx"
            types = {} if target else {"signed": False}
            se.export_onnx(source, data[0], self.files[title], runtime=target, **types, **options)
        self.proof = se.verify_onnx(self.ours, data[-1], self.files["retarget"], runtime=runtime)

    def report(self, unseen: list[Any], accuracy: Any, timed: dict[str, Any]) -> se.Report:
        rows = contest.contest(self.runtime, self.files, unseen, accuracy, timed)
        facts = {"integer_layers": self.proof.summary["integer_layers"], "layers": len(self.proof)}
        return se.Report(rows.values(), **facts, retarget_seconds=self.seconds, ok=self.proof.ok)


if __name__ == "__main__":
    sys.exit(main())
