"""How often `profile` raises a false alarm, and how often it finds a layer that got slower."""

import copy
import random
import sys

import torch

import subgraph_extract as se
from subgraph_extract.report import Row

from . import common, models


def main(argv: list[str] | None = None) -> int:
    args = common.parser(__doc__).parse_args(argv)
    model = models.chain(2) if args.quick else models.architecture("timm:resnet18")[0]
    x = torch.randn(1, 4, 8, 8) if args.quick else torch.randn(1, 3, 112, 112)
    given, runs = (model.to(args.device), x.to(args.device)), 1 if args.quick else 20
    baseline, choose = se.profile(*given), random.Random(0).randrange

    def finds(number: int) -> bool:
        """In this baseline, that layer took two thirds of the time."""
        faster = copy.deepcopy(baseline)
        faster.rows[number]["forward_ms"] /= 1.5
        return not se.profile(*given, baseline=faster).rows[number]["ok"]

    alarms = sum(not se.profile(*given, baseline=baseline).ok for _ in range(runs))
    found = sum(finds(choose(len(baseline))) for _ in range(runs))
    rows: list[Row] = [{"name": "false alarms", "count": alarms}, {"name": "found", "count": found}]
    report = se.Report(rows, runs=runs, ok=alarms <= 1 and found >= runs - 1)
    common.publish("gates", {"gates": report}, args)
    return 0 if report or args.quick else 1


if __name__ == "__main__":
    sys.exit(main())
