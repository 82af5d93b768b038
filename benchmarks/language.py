"""A language model with int4 weights in groups of 64: `calibrate` beside NNCF's own methods."""

from __future__ import annotations

import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

import subgraph_extract as se
from subgraph_extract.cli.text import token_runs
from subgraph_extract.optimize import STEPS

from . import common, recipes

METHODS = ["nncf", "nncf-best", "calibrate"]


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument(
        "--text", type=Path, required=True, help="holds calibration.txt and evaluation.txt"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    args = parser.parse_args(argv)
    model = recipes.from_hub(args.model).to(args.device)

    def batches(name: str, count: int) -> list[dict[str, Any]]:
        length = 16 if args.quick else recipes.TOKENS
        runs = token_runs(model, args.text / f"{name}.txt", length, count)
        return [{"input_ids": row[None].to(args.device)} for row in runs[:count]]

    data, scored = batches("calibration", 32), batches("evaluation", 16)
    truth = [model(**batch).logits[0].log_softmax(-1) for batch in scored]

    def row(name: str, candidate: nn.Module, seconds: float | None = None) -> dict[str, Any]:
        loss = divergence = 0.0
        for batch, expected in zip(scored, truth, strict=True):
            actual = candidate(**batch).logits[0].log_softmax(-1)
            loss += float(nn.functional.nll_loss(actual[:-1], batch["input_ids"][0, 1:]))
            divergence += float((expected.exp() * (expected - actual)).sum(-1).mean())
        scores = {"kl": divergence / len(scored), "perplexity": math.exp(loss / len(scored))}
        megabytes = (
            sum({x.data_ptr(): x.nbytes for x in candidate.state_dict().values()}.values()) / 1e6
        )
        print(
            result := {"name": name, **scores, "mb": megabytes, "seconds": seconds}, file=sys.stderr
        )
        return result

    rows, quantized = [row("float", model)], recipes.int4_weights(model, data)
    if "calibrate" in args.methods:
        rows.append(
            row("calibrate", *common.timed(se.calibrate, model, quantized, data, steps=STEPS))
        )
    if "nncf" in args.methods:
        rows.append(row("NNCF", quantized))
    if "nncf-best" in args.methods:
        best = common.timed(recipes.int4_weights, model, data, awq=True, scale_estimation=True)
        rows.append(row("NNCF with AWQ and scale estimation", *best))
    common.publish("language", {args.model: se.Report(rows)}, args)


if __name__ == "__main__":
    main()
