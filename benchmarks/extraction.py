"""The time and memory that extraction takes, beside NNCF's graph and extractor."""

from __future__ import annotations

import argparse
import functools
import gc
import sys
from typing import Any

import torch
from torch import Tensor, nn

import subgraph_extract as se
from subgraph_extract.extract.nncf_models import wrappable
from subgraph_extract.support.timing import peak_bytes, race

from . import common, models, peers


def run(args: argparse.Namespace) -> dict[str, se.Report]:
    model, x = models.subject(args.quick, args.device)
    rows = [timed("decoder" if args.quick else "ResNet-50", model, x, 2 if args.quick else 9)]
    for units in (2, 20) if args.quick else (200, 2000):
        chain = wrappable(models.chain(units)).to(args.device)
        if common.installed("nncf"):
            from nncf.torch.function_hook import wrap_model

            chain = wrap_model(chain)
        rows.append(
            timed(f"chain of {units}", chain, torch.randn(1, 4, 8, 8, device=args.device), 3)
        )
    times = se.Report(rows, growth_for_ten_times_the_units=rows[2]["ms"] / rows[1]["ms"])
    return {"extraction": times, "memory": memory(model, x)}


@torch.no_grad()
def timed(name: str, model: nn.Module, x: Tensor, rounds: int) -> dict[str, Any]:
    print(f"Timing extraction from {name}", file=sys.stderr)
    works = {"forward": model, "ours": functools.partial(se.extract_layers, model)}
    if common.installed("nncf"):
        works["nncf"] = functools.partial(peers.nncf_extract, model)
    gc.collect()
    timings = race(
        {key: functools.partial(work, x) for key, work in works.items()},
        x.device,
        rounds,
        patience=20,
    )
    ours = timings["ours"]
    row = {
        "name": name,
        "ms": ours.median * 1e3,
        "spread_ms": ours.spread * 1e3,
        "forward_passes": ours.median / timings["forward"].median,
    }
    if "nncf" in timings:
        row |= {
            "nncf_ms": timings["nncf"].median * 1e3,
            "speedup": timings["nncf"].median / ours.median,
        }
    return row


@torch.no_grad()
def memory(model: nn.Module, x: Tensor) -> se.Report:
    """Tensors allocated beyond the model's own. The allowance is twice its weights and a pass."""
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    allowance = 2 * weights + peak_bytes(lambda: model(x), x.device)
    works = {
        "trace": lambda: se.trace(model, x),
        "extract_layers": lambda: se.extract_layers(model, x),
        "extract_layers, folded": lambda: se.extract_layers(model, x, batchnorm="folded"),
    }
    peaks = {name: peak_bytes(work, x.device) for name, work in works.items()}
    rows = [
        {"name": name, "peak_mb": peak / 1e6, "of_allowance": peak / allowance}
        for name, peak in peaks.items()
    ]
    return se.Report(rows, weights_mb=weights / 1e6)
