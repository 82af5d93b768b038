"""Each block's error against its source, in torch and in onnxruntime."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import subgraph_extract as se
from examples.models import encoder_decoder
from subgraph_extract.cli.quantize import quantize
from subgraph_extract.extract.build import BATCHNORM_MODES
from subgraph_extract.support.inputs import as_arguments
from subgraph_extract.support.state import measuring
from subgraph_extract.support.timing import peak_bytes
from subgraph_extract.support.tolerances import relative_error, tolerance
from subgraph_extract.support.trees import map_tensors

from . import common, models, peers


def main(argv: list[str] | None = None) -> int:
    parser = common.parser(__doc__)
    parser.add_argument(
        "--architectures",
        action="store_true",
        help="25 of timm's and torchvision's, in place of the pretrained ResNets",
    )
    parser.add_argument(
        "--transformers", action="store_true", help="pretrained ones, in torch alone"
    )
    args = parser.parse_args(argv)
    if args.transformers:
        reports = {"parity": transformers(args)}
    else:
        reports = run(args, zoo=args.architectures)
    common.publish("parity", reports, args)
    return 0 if reports["parity"].summary["ok"] else 1


def run(args: argparse.Namespace, zoo: bool = False) -> dict[str, se.Report]:
    reports = {}
    for name, model, x in sources(args.quick, zoo):
        print(f"Checking {name}", file=sys.stderr)
        reports[name] = check(model.to(args.device), x.to(args.device))
    rows = [
        {
            "name": name,
            "layers": len(report),
            "skipped": len(report.skipped),
            **{
                key: max(row[key] for row in report)
                for key in (*BATCHNORM_MODES, "onnxruntime")
                if key in report.rows[0]
            },
            "ok": report.summary["ok"],
        }
        for name, report in reports.items()
    ]
    return reports | {"parity": se.Report(rows, ok=all(row["ok"] for row in rows))}


@torch.no_grad()
def transformers(args: argparse.Namespace) -> se.Report:
    """Also the peak memory of `trace`, as a share of the weights plus a forward pass."""
    rows = []
    for name, model, x in models.transformers():
        print(f"Checking {name}", file=sys.stderr)
        x = map_tensors(x, lambda tensor: tensor.to(args.device))
        inputs, keywords = as_arguments(x)
        forward = peak_bytes(
            functools.partial(model.to(args.device), *inputs, **keywords), args.device
        )
        allowance = forward + sum(
            tensor.nbytes for tensor in (*model.parameters(), *model.buffers())
        )
        peak = peak_bytes(functools.partial(se.trace, model, x), args.device)
        report, layers = se.verify(model, x), se.trace(model, x).layers
        counts = {
            "layers": len(report),
            "grids": sum(bool(x.grid) for x in layers),
            "skipped": len(report.skipped),
        }
        error = max(row["error"] for row in report)
        rows.append(
            {
                "name": name,
                **counts,
                "error": error,
                "trace_mb": peak / 1e6,
                "of_allowance": peak / allowance,
                "ok": report.ok,
            }
        )
    return se.Report(rows, ok=all(row["ok"] for row in rows))


def sources(quick: bool, zoo: bool) -> Iterator[tuple[str, nn.Module, Tensor]]:
    torch.manual_seed(0)
    floats = {"decoder": encoder_decoder()}
    if zoo and not quick:
        yield from ((name, *models.architecture(name)) for name in models.ARCHITECTURES)
    elif not quick:
        names = ["resnet18"] * common.installed("timm") + ["resnet50"]
        floats |= {name: models.pretrained(name) for name in names}
    for name, model in floats.items():
        x = torch.randn(2, 3, 32, 32) if quick else torch.randn(2, 3, 224, 224)
        yield name, model, x
        if common.installed("nncf"):
            yield f"{name}, NNCF int8", quantize(model.cpu(), [x], "int8"), x


def check(model: nn.Module, x: Tensor) -> se.Report:
    rows: dict[str, dict] = {}
    for mode in BATCHNORM_MODES:
        for row in (report := se.verify(model, x, batchnorm=mode)):
            rows.setdefault(row["name"], {"name": row["name"], "kind": row["kind"]})[mode] = row[
                "error"
            ]
    if common.installed("onnxruntime") and common.installed("onnxscript"):
        found = measuring(next)(se.capture(model, [x]))
        blocks = se.extract_layers(model, x, batchnorm="folded")
        outputs = peers.in_runtime(
            "onnxruntime", list(blocks.values()), [found[name][0] for name in blocks]
        )()
        for name, y in zip(blocks, outputs, strict=True):
            rows[name]["onnxruntime"] = relative_error(y, found[name][1].cpu())
    for row in rows.values():
        row["ok"] = all(
            error <= tolerance(x.dtype) for error in row.values() if isinstance(error, float)
        )
    return se.Report(rows.values(), report.skipped, ok=all(row["ok"] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
