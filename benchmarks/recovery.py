"""`recover` on NNCF's int8 models, scored on images that it never saw."""

from __future__ import annotations

import argparse
import sys
import warnings

import torch

import subgraph_extract as se
from subgraph_extract.report import Row

from . import common, models, recipes

TARGETS = {
    "mobilenetv3_small_100": {"agreement": 0.94},
    "efficientnet_b0": {"agreement": 0.95},
    "detector": {"output_sqnr": 42.0},
}


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    common.add_images(parser := common.parser(__doc__))
    parser.add_argument("--models", nargs="+", choices=TARGETS, default=list(TARGETS))
    args = parser.parse_args(argv)
    with warnings.catch_warnings(action="ignore"):
        rows = [measure(name, args) for name in (["detector"] if args.quick else args.models)]
    common.publish("recovery", {"recovery": se.Report(rows)}, args)
    return 0 if all(row["verdict"] != "missed" for row in rows) else 1


def measure(name: str, args: argparse.Namespace) -> Row:
    size, ((key, goal),) = 32 if args.quick else 224, TARGETS[name].items()
    data = common.images(args, "calibration", 128, size)[0]
    unseen = common.images(args, "evaluation", 512, size)[0]
    torch.manual_seed(0)
    model = recipes.Detector(torch.cat(data[:2])) if name == "detector" else models.pretrained(name)
    quantized = recipes.int8_network(model.eval(), data)
    target = {key: 20.0 if args.quick else goal}
    result, seconds = common.timed(se.recover, model, quantized, data, **target, progress=False)
    summary = result.recovery_report.summary
    expected = torch.cat([model(x) for x in unseen])

    def score(candidate: torch.nn.Module) -> float:
        actual = torch.cat([candidate(x) for x in unseen])
        if key == "agreement":
            return float((actual.argmax(1) == expected.argmax(1)).float().mean())
        return recipes.centred_sqnr(actual, expected)

    return {
        "name": name,
        "target": summary["target"],
        "verdict": summary["verdict"],
        "before": score(quantized),
        "after": score(result),
        "counted": summary["score_after"],
        "widened": f"{summary['widened']} of {summary['quantizers']}",
        "calibrations": summary["calibrations"],
        "seconds": seconds,
    }


if __name__ == "__main__":
    sys.exit(main())
