"""Quantized models as ONNX files: their size, and how they load, agree and run in both runtimes."""

from __future__ import annotations

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import subgraph_extract as se
from examples.models import UNet, encoder_decoder
from subgraph_extract.support.inputs import as_arguments
from subgraph_extract.support.timing import race
from subgraph_extract.support.trees import tensors_in

from . import common, models, recipes
from .peers import RUNTIMES

OTHERS = ["resnet50", "unet", "language"]
Quantize = Callable[[], nn.Module]


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    parser = common.parser(__doc__)
    names = [*OTHERS, *models.ARCHITECTURES]
    parser.add_argument("--models", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--toolkits", nargs="+", choices=["nncf", "pt2e"], default=["nncf", "pt2e"])
    args = parser.parse_args(argv)
    rows, skipped = [], {}
    for name, model, x, make in subjects(args):
        try:
            quantized = make()
            inputs, kwargs = as_arguments(x)
            quantized(*inputs, **kwargs)
        except Exception as error:
            skipped[name] = f"the toolkit cannot quantize it: {error!r}"[:160]
            continue
        float_model = model if name.startswith("resnet50") else None
        rows.append({"name": name, **measure(quantized, x, float_model)})
        print(rows[-1], file=sys.stderr)
    ok = all(row[f"{runtime}_ok"] for row in rows for runtime in RUNTIMES)
    common.publish("shipping", {"shipping": se.Report(rows, skipped, ok=ok)}, args)
    return 0 if ok else 1


def subjects(args: argparse.Namespace) -> Iterator[tuple[str, nn.Module, Any, Quantize]]:
    for name in ["decoder"] if args.quick else args.models:
        torch.manual_seed(0)
        if name == "language":
            model = recipes.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
            ids = {"input_ids": torch.randint(1000, (1, 32))}
            yield (
                "SmolLM2, nncf int4",
                model,
                ids,
                functools.partial(recipes.int4_weights, model, [ids]),
            )
            continue
        if name in models.ARCHITECTURES:
            model, x = models.architecture(name)
        else:
            makers = {"decoder": encoder_decoder, "unet": UNet}
            model = makers[name]().eval() if name in makers else models.pretrained(name)
            x = torch.randn(1, 3, *[32 if args.quick else 224] * 2)
        if "nncf" in args.toolkits:
            attends = any(part in name for part in ("vit", "swin"))
            yield f"{name}, nncf", model, x, functools.partial(models.seven_bit, model, x, attends)
        if "pt2e" in args.toolkits:
            yield f"{name}, pt2e", model, x, functools.partial(recipes.pt2e, model, x, bits=7)


def measure(quantized: nn.Module, x: Any, float_model: nn.Module | None) -> dict[str, Any]:
    """With `float_model`, its file is timed too."""
    row: dict[str, Any] = dict.fromkeys(["mb", "layers"])
    row |= {
        f"{r}_{key}": None for r in RUNTIMES for key in ("ok", "sqnr", "integer", "ms", "speedup")
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = [
            Path(folder, name)
            for name in ("quantized.onnx", "float.onnx")[: 2 if float_model else 1]
        ]
        try:
            for model, path in zip((quantized, float_model), paths, strict=False):
                se.export_onnx(model, x, path)
            row["mb"], notes = paths[0].stat().st_size / 1e6, []
            for name, kind in RUNTIMES.items():
                report = se.verify_onnx(quantized, x, paths[0], runtime=name)
                sessions = {
                    path.stem: kind(path, torch.get_num_threads(), [y.shape for y in tensors_in(x)])
                    for path in paths
                }
                works = {
                    key: functools.partial(s.run, tensors_in(x)) for key, s in sessions.items()
                }
                times = [
                    t.median
                    for t in race(works, torch.device("cpu"), 15, 3 if float_model else 0).values()
                ]
                found = {
                    "ok": report.ok,
                    "sqnr": report.summary["output_sqnr"],
                    "integer": report.summary["integer_layers"],
                }
                found |= {"ms": times[0] * 1e3, "speedup": float_model and times[1] / times[0]}
                row |= {"layers": len(report)} | {
                    f"{name}_{key}": value for key, value in found.items()
                }
                notes += [f"{name}: {report.summary['cause']}"] if not report else []
        except se.ExtractionError as error:
            notes = [str(error).splitlines()[0]]
    return row | {"note": "; ".join(notes)[:200]}


if __name__ == "__main__":
    sys.exit(main())
