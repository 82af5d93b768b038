"""Parity, latency and extraction on pretrained models, on the GPU where there is one."""

from __future__ import annotations

import sys

from . import common, extraction, latency, parity, whole

PARTS = {
    "parity": parity.run,
    "latency": latency.run,
    "whole": whole.run,
    "extraction": extraction.run,
}


def main(argv: list[str] | None = None) -> int:
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--runtimes", action="store_true", help="let them compete for each block, at batch 1"
    )
    whole.add_arguments(parser, whole.MAIN_RUNS)
    args = parser.parse_args(argv)
    print(f"Running on {args.device}", file=sys.stderr)
    reports = {title: report for part in args.only for title, report in PARTS[part](args).items()}
    common.publish("suite", reports, args)
    if "latency" in args.only and common.installed("matplotlib"):
        from .chart import draw

        draw(reports, args.output / "latency.png")
    return 0 if all(report.summary.get("ok", True) for report in reports.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
