"""`sensitivity` beside the truth: NNCF's own model, run with one quantizer on at a time."""

from __future__ import annotations

import sys
from typing import Any

import torch
from scipy import stats
from torch import Tensor, nn

import subgraph_extract as se
from examples.models import encoder_decoder
from subgraph_extract.cli.quantize import quantize
from subgraph_extract.extract.extraction import program_of

from . import common, models, recipes

MODELS = ["resnet18", "resnet50", "dinov2-small"]


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    common.add_images(parser)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--samples", type=int, default=16)
    args = parser.parse_args(argv)
    data, _ = common.images(args, "calibration", args.samples, 32 if args.quick else 224)
    rows = []
    for name in ["decoder"] if args.quick else args.models:
        if name == "dinov2-small":
            model: nn.Module = recipes.Logits(recipes.from_hub(f"facebook/{name}")).to(args.device)
            quantized = recipes.transformer(model, data)
        else:
            model = (encoder_decoder() if args.quick else models.pretrained(name)).to(args.device)
            quantized = quantize(model, data, "int8")
        rows.append({"name": name, **measure(model, quantized, data)})
        print(rows[-1], file=sys.stderr)
    common.publish("sensitivity", {"sensitivity": se.Report(rows)}, args)


def measure(model: nn.Module, quantized: nn.Module, data: list[Tensor]) -> dict[str, Any]:
    def outputs() -> Tensor:
        return torch.cat([quantized(x) for x in data])

    one_pass = min(common.timed(outputs)[1] for _ in range(2))
    report, seconds = common.timed(se.sensitivity, model, quantized, data)
    switches = nncf_quantizers(quantized, data[0])
    for module in switches.values():
        module.disable_quantization()
    truth, errors = outputs(), {}
    for name, module in switches.items():
        module.enable_quantization()
        errors[name] = float((outputs() - truth).square().sum())
        module.disable_quantization()
    for module in switches.values():
        module.enable_quantization()
    correlation = stats.spearmanr([report[name]["share"] for name in errors], list(errors.values()))

    quantizers = se.trace(quantized, data[0][:1]).quantizers.values()
    activations = [q for q in quantizers if q.role == "activation"]
    victim = activations[len(activations) // 2]
    se.write_back(quantized, {victim.name: victim.grid.replace(scale=200 * victim.grid.scale)})
    ranking = [row["name"] for row in se.sensitivity(model, quantized, [data[0][:2]])]
    return {
        "quantizers": len(errors),
        "rank_correlation": float(correlation.statistic),
        "passes": seconds / one_pass,
        "rank_of_a_wide_range": ranking.index(victim.name) + 1,
    }


def nncf_quantizers(quantized: nn.Module, x: Tensor) -> dict[str, Any]:
    """NNCF's modules, under our names for them."""
    program = program_of(quantized, x[:1])
    calls = {name: match.sites[0].node.call for name, match in program.quantizers.items()}
    return {
        name: quantized.get_submodule(program.tape.calls[call].path) for name, call in calls.items()
    }


if __name__ == "__main__":
    main()
