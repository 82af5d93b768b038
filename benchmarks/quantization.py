"""`quantize` beside the float file and each runtime's own quantizer, held to quantization.json.

Each run has a process of its own, for its peak memory. Files are timed on one thread.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

import subgraph_extract as se
from subgraph_extract.deploy import runtimes
from subgraph_extract.support.devices import may_saturate

from . import common, contest, models, peers, recipes

LEAST = json.loads(Path(__file__).with_suffix(".json").read_text())
"""For each model, what our file must reach. The speeds are onnxruntime's, on x86 without VNNI."""
VISION = [name for name, least in LEAST.items() if name != "version" and "agreement" in least]
RUNS = [f"{name}:onnxruntime" for name in (*VISION, "minilm", "int4")]
RUNS += [f"{name}:openvino" for name in VISION]
MOST_SECONDS, MOST_GB, LEAST_INTEGER, OF_PEERS_SPEED = 120, 3, 0.9, 0.95


def main(argv: list[str] | None = None) -> int:
    common.add_images(parser := common.parser(__doc__))
    parser.add_argument("--text", type=Path, help="holds calibration.txt and evaluation.txt")
    parser.add_argument("--runs", nargs="+", default=RUNS, metavar="MODEL:RUNTIME")
    args, reports = parser.parse_args(argv), {}
    for run in ["int4:onnxruntime"] if args.quick else args.runs:
        if run.startswith("minilm") and args.text is None:
            print("minilm needs --text, and is left out.", file=sys.stderr)
            continue
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            reports[run], weights = pool.apply(measure, (*run.split(":"), args))
        common.WEIGHTS |= weights
        print(f"{run}\n{reports[run]}", file=sys.stderr)
    common.publish("quantization", reports, args)
    return 0 if args.quick or all(reports.values()) else 1


@torch.no_grad()
def measure(name: str, runtime: str, args: argparse.Namespace) -> tuple[se.Report, dict[str, str]]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        run = Run(runtime, Path(folder))
        rows = {"minilm": text, "int4": four_bits}.get(name, vision)(run, name, args)
    missed = ", ".join(run.misses(LEAST.get(name, {}), rows))
    return se.Report(rows.values(), **run.facts, missed=missed, ok=not missed), common.WEIGHTS


def vision(run: "Run", name: str, args: argparse.Namespace) -> dict[str, Any]:
    data, is_transformer = (
        common.images(args, "calibration", 64, 224)[0],
        "vit" in name or "deit" in name,
    )
    run.quantize(models.pretrained(name).to(args.device), data)
    plain = run.files["float"]
    if run.runtime == "openvino":
        run.files["nncf.quantize"] = peers.nncf_for_openvino(plain, data, is_transformer)
    elif is_transformer:
        run.files |= peers.dynamic_files(plain)
    else:
        run.files["quantize_static"] = peers.quantize_static(plain, data)
    unseen, timed = common.images(args, "evaluation", 512, 224)[0], {"speedup": data[0][:1]}
    return contest.contest(run.runtime, run.files, unseen, contest.agreement, timed)


def text(run: "Run", name: str, args: argparse.Namespace) -> dict[str, Any]:
    import transformers

    data, unseen = (
        common.sentences(args, x, 256, recipes.MINILM) for x in ("calibration", "evaluation")
    )
    axes = {key: {0: "batch", 1: "length"} for key in data[0]}
    run.quantize(transformers.AutoModel.from_pretrained(recipes.MINILM), data, dynamic_axes=axes)
    run.files |= peers.dynamic_files(run.files["float"])
    given = run.files, unseen, contest.cosine, {"speedup": unseen[0]}, contest.mean_of_tokens
    return contest.contest(run.runtime, *given)


def four_bits(run: "Run", name: str, args: argparse.Namespace) -> dict[str, Any]:
    width = 64 if args.quick else 2048
    model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
    ours, x = (
        run.quantize(model, [torch.randn(64, width) for _ in range(4)], 4),
        torch.randn(1, width),
    )
    rows = contest.contest(run.runtime, run.files, [x], lambda *_: {}, {"speedup": x})
    (y,) = runtimes.named(run.runtime).session(run.files["quantize"]).run([x])
    rows["float"]["sqnr_to_simulated"] = None
    rows["quantize"]["sqnr_to_simulated"] = recipes.centred_sqnr(y, ours(x))
    return rows


class Run:
    def __init__(self, runtime: str, folder: Path) -> None:
        self.runtime, self.facts = runtime, dict[str, Any]()
        self.files = {title: folder / f"{title}.onnx" for title in ("float", "quantize")}

    def quantize(self, model: nn.Module, data: list[Any], bits: int = 8, **options: Any) -> Any:
        given: Any = {"runtime": self.runtime, "weight_bits": bits, "progress": False}
        ours, seconds = common.timed(se.quantize, model.eval(), data, **given)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        for source, path in zip((model, ours), self.files.values(), strict=True):
            se.export_onnx(source, data[0], path, runtime=self.runtime, **options)
        proof = se.verify_onnx(ours, data[-1], self.files["quantize"], runtime=self.runtime)
        self.facts = {"seconds": seconds, "peak_gb": peak, "proved": proof.ok, "of": len(proof)}
        self.facts["integer_layers"] = proof.summary["integer_layers"]
        return ours

    def misses(self, least: dict[str, float], rows: dict[str, Any]) -> list[str]:
        facts, ours, least = self.facts, rows["quantize"], dict(least)
        others = [row for title, row in rows.items() if title not in ("float", "quantize")]
        if others and not (self.runtime == "onnxruntime" and may_saturate() and "speedup" in least):
            least["speedup"] = OF_PEERS_SPEED * max(row["speedup"] for row in others)
        if self.runtime == "openvino" and others:
            least["agreement"] = max(least["agreement"], others[0]["agreement"] - 0.01)
        held = {key: ours[key] >= value for key, value in least.items()}
        held |= {"seconds": facts["seconds"] <= MOST_SECONDS, "memory": facts["peak_gb"] <= MOST_GB}
        held |= {"integer_layers": facts["integer_layers"] >= LEAST_INTEGER * facts["of"]}
        return [key for key, holds in (held | {"proof": facts["proved"]}).items() if not holds]


if __name__ == "__main__":
    sys.exit(main())
