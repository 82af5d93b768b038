"""`ship` for a target: its file on unseen data, beside onnxruntime's own quantizers."""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import subgraph_extract as se
from subgraph_extract import cli
from subgraph_extract.analysis import detections
from subgraph_extract.support.devices import may_saturate

from . import common, contest, models, peers, recipes

DETR, OF_PEERS_SPEED = "facebook/detr-resnet-50", 0.95


class Goal(NamedTuple):
    agreement: float
    speedup: float | None
    """In onnxruntime, on x86 without VNNI. `None` is for that of `quantize_dynamic`."""
    seconds: int = 300


GOALS = {
    "mobilenetv3_large_100": Goal(0.93, 1.05),
    "efficientnet_b0": Goal(0.93, 1.1),
    "mobilenetv3_small_100": Goal(0.95, 0.98),
    "deit_tiny_patch16_224": Goal(0.95, 1.45),
    "minilm": Goal(0.99, None),
    "detr": Goal(0.8, 1.3, 600),
}


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    common.add_images(parser := common.parser(__doc__))
    parser.add_argument("--text", type=Path, help="holds calibration.txt and evaluation.txt")
    parser.add_argument("--models", nargs="+", choices=GOALS, default=list(GOALS))
    args, reports = parser.parse_args(argv), {}
    for name in ["mobilenetv3_small_100"] if args.quick else args.models:
        if name == "minilm" and args.text is None:
            print("minilm needs --text, and is left out.", file=sys.stderr)
            continue
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            files = {title: Path(folder, f"{title}.onnx") for title in ("float", "ship")}
            run = {"minilm": text, "detr": detector}.get(name, classifier)
            reports[name] = judged(GOALS[name], *run(name, files, args))
        print(f"{name}\n{reports[name]}", file=sys.stderr)
    common.publish("targets", reports, args)
    return 0 if args.quick or all(reports.values()) else 1


def judged(goal: Goal, said: dict[str, Any], seconds: float, rows: dict[str, Any]) -> se.Report:
    ours, others = rows["ship"], [row["speedup"] for key, row in rows.items() if "quant" in key]
    score = next(value for key, value in ours.items() if key not in ("name", "speedup"))
    least = goal.speedup or OF_PEERS_SPEED * max(others)
    held = {"accuracy": score >= goal.agreement, "seconds": seconds <= goal.seconds}
    held |= {"speed": ours["speedup"] >= least or not may_saturate(), "verdict": said["ok"]}
    facts = {key: said[key] for key in ("verdict", "score_after", "score_at_least", "speed")}
    facts["tried"] = "; ".join(f"{x['name']}: {x['outcome']}" for x in said["candidates"])
    missed = ", ".join(key for key, holds in held.items() if not holds)
    return se.Report(rows.values(), **facts, seconds=seconds, missed=missed, ok=not missed)


def shipped(model: Any, data: list[Tensor], files: dict[str, Path], **options: Any) -> Any:
    report, seconds = common.timed(
        se.ship, model, data, files["ship"], runtime="onnxruntime", **options
    )
    se.export_onnx(model, data[0][:1], files["float"], runtime="onnxruntime")
    return report.summary, seconds


def classifier(name: str, files: dict[str, Path], args: argparse.Namespace) -> Any:
    size = 32 if args.quick else 224
    model = models.pretrained("test_resnet" if args.quick else name)
    data, unseen = (
        common.images(args, *x, size)[0] for x in (("calibration", 256), ("evaluation", 512))
    )
    said = shipped(model, data, files, agreement=GOALS[name].agreement)
    if "deit" in name:
        files |= peers.dynamic_files(files["float"])
    else:
        files["quantize_static"] = peers.quantize_static(files["float"], data[:8])
    return *said, contest.contest(
        "onnxruntime", files, unseen, contest.agreement, {"speedup": data[0][:1]}
    )


def text(name: str, files: dict[str, Path], args: argparse.Namespace) -> Any:
    """By the command."""
    lines = files["ship"].with_name("lines.txt")
    lines.write_text("\n".join(common.lines_of(args, "calibration", 256)), encoding="utf-8")
    given = [f"hf:{recipes.MINILM}", "--data", str(lines), "--runtime", "onnxruntime", "--json"]
    target = ["--task", "embeddings", "--agreement", str(GOALS[name].agreement)]
    with contextlib.redirect_stdout(io.StringIO()):
        cli.main(["export", *given, "--output", str(files["float"])])
    with contextlib.redirect_stdout(printed := io.StringIO()):
        _, seconds = common.timed(
            cli.main, ["ship", *given, *target, "--output", str(files["ship"])]
        )
    files |= peers.dynamic_files(files["float"])
    names = [name for name, _ in peers.RUNTIMES["onnxruntime"](files["float"]).inputs]
    unseen = [
        {k: x[k] for k in names} for x in common.sentences(args, "evaluation", 256, recipes.MINILM)
    ]
    scoring = contest.cosine, {"speedup": unseen[0]}, contest.mean_of_tokens
    return (
        json.loads(printed.getvalue()),
        seconds,
        contest.contest("onnxruntime", files, unseen, *scoring),
    )


def detector(name: str, files: dict[str, Path], args: argparse.Namespace) -> Any:
    model = Detections(recipes.from_hub(DETR)).eval()
    data, unseen = (common.images(args, x, 256, 224)[0] for x in ("calibration", "evaluation"))
    said = shipped(model, data, files, agreement=GOALS[name].agreement, task="detections")
    data, unseen = (
        list(torch.cat(x).split(1)) for x in (data, unseen)
    )  # Its code fixes the batch.
    files["quantize_static"] = peers.quantize_static(files["float"], data[:16])

    def f1(actual: Tensor, expected: Tensor) -> dict[str, float]:
        theirs, ours = (
            [{"logits": x[:, 4:], "boxes": x[:, :4]} for x in y] for y in (expected, actual)
        )
        read = detections.reader_for(theirs)
        scores = [detections.f1(read(a), read(b)) for a, b in zip(theirs, ours, strict=True)]
        return {"f1": float(torch.tensor([x for x in scores if x is not None]).mean())}

    scoring = f1, {"speedup": data[0][:1]}, lambda outputs, _: torch.cat(outputs[::-1], 2)
    return *said, contest.contest("onnxruntime", files, unseen, *scoring)


class Detections(recipes.Logits):
    def forward(self, x: Tensor) -> Any:
        result = self.model(x)
        return {"logits": result.logits, "pred_boxes": result.pred_boxes}


if __name__ == "__main__":
    sys.exit(main())
