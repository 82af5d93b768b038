"""How fast blocks run, beside NNCF's extracted modules, the runtimes and a matrix product."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import subgraph_extract as se
from subgraph_extract.speed.layers import channels_last
from subgraph_extract.speed.profile import block_row
from subgraph_extract.support.state import Undo, assign, full_precision, grad_mode, under
from subgraph_extract.support.timing import race

from . import common, models, peers

BASELINES = ("NNCF", "NNCF, channels-last")
Works = dict[str, Callable[[], Any]]


def run(args: argparse.Namespace) -> dict[str, se.Report]:
    model, x = models.subject(args.quick, args.device)
    settings = [(torch.float32, "ieee", 1), (torch.float32, "ieee", 2 if args.quick else 16)]
    settings += [(torch.float32, "tf32", 1)] * (args.device.type == "cuda")
    settings += [(torch.bfloat16, "ieee", 1), (torch.float16, "ieee", 1)]
    settings = settings[:1] if args.runtimes else settings
    theirs = peers.nncf_extract(model, x) if common.installed("nncf") else {}
    reports = {}
    for dtype, precision, batch in settings:
        title = (
            f"{str(dtype).removeprefix('torch.')}{', TF32' * (precision == 'tf32')}, batch {batch}"
        )
        print(f"Timing {title}", file=sys.stderr)
        layers = models.blocks_and_inputs(model, x.expand(batch, -1, -1, -1))
        # NNCF has no module for a transposed convolution, and leaves reflect padding outside.
        layers = {
            n: pair
            for n, pair in layers.items()
            if not theirs or (n in theirs and pair[0].pad is None)
        }
        if dtype.itemsize < 4 and matmul_rate(dtype, args) < matmul_rate(torch.float32, args) / 4:
            layers = dict(
                list(layers.items())[1::18]
            )  # The type is emulated, and would take an hour.
        setting = under(grad_mode(False), allow_tf32 if precision == "tf32" else full_precision)
        found = setting(measure)(layers, theirs, dtype, args)
        reports[f"layers: {title}"], reports[f"latency: {title}"] = found
    return reports


def allow_tf32(undo: Undo) -> None:
    assign(undo, torch.backends, "fp32_precision", "tf32")


def measure(
    layers: dict[str, tuple[se.Block, Tensor]],
    theirs: dict[str, nn.Module],
    dtype: torch.dtype,
    args: argparse.Namespace,
) -> tuple[se.Report, se.Report]:
    """A row for each layer, and one for each contender with the sum over layers."""
    rows, totals, rounds = [], {}, 2 if args.quick else 15
    for name, (block, x) in layers.items():
        block, x = block.to(dtype), x.to(dtype)
        works, backend = contenders(block, x, theirs.get(name), args.runtimes)
        timings = race(works, args.device, rounds, settle=args.runtimes)
        rows.append(
            {
                **block_row(block, x, 3),
                "backend": backend,
                **{f"{k} ms": t.median * 1e3 for k, t in timings.items()},
            }
        )
        for key, timing in timings.items():
            totals[key] = totals.get(key, 0) + torch.tensor(timing)
    for runtime in filter(common.installed, ("onnxruntime", "openvino")):
        if dtype == torch.float32 and args.device.type == "cpu":
            floats = [without_grid(block) for block, _ in layers.values()]
            work = peers.in_runtime(runtime, floats, [x for _, x in layers.values()])
            totals[runtime] = torch.tensor(race({"": work}, args.device, rounds, patience=5)[""])
    baseline = min(
        (float(totals[key][0]) for key in BASELINES if key in totals),
        default=float(totals["block"][0]),
    )
    flops = sum(block.layer.flops or 0 for block, _ in layers.values())
    summed = [
        {
            "name": key,
            "ms": median * 1e3,
            "spread_ms": spread * 1e3,
            "gflop_s": flops / median / 1e9,
            "speedup": baseline / median,
        }
        for key, total in totals.items()
        for median, spread in [total.tolist()]
    ]
    return se.Report(rows), se.Report(
        summed,
        blocks=len(layers),
        baseline="NNCF" if theirs else "block",
        matmul_gflop_s=matmul_rate(dtype, args),
    )


def without_grid(block: se.Block) -> se.Block:
    """Or the runtime would dequantize its weight at every run."""
    twin = copy.copy(block)
    twin.layer = dataclasses.replace(block.layer, grid=None)
    return twin


def contenders(block: se.Block, x: Tensor, theirs: Any, runtimes: bool) -> tuple[Works, str]:
    """Whoever prefers channels-last gets its input so, as it would inside such a model."""
    last, calls = channels_last(x), {}
    if theirs is not None:
        calls["NNCF"] = _converted(theirs, lambda t: t.to(x.dtype)), x
        calls["NNCF, channels-last"] = (
            _converted(theirs, lambda t: channels_last(t.to(x.dtype))),
            last,
        )
    calls["block"] = block, x
    calls["accelerate, default layout"] = se.accelerate(block, x), x
    calls["accelerate"] = (fast := se.accelerate(block, last)), last
    if x.is_cuda:  # There a block is so quick that watching its weights shows.
        calls["accelerate, frozen"] = se.accelerate(block, x, frozen=True), x
    if block.layer.input_grid and x.is_cpu and x.dtype == torch.float32:
        calls["accelerate, int8"] = se.accelerate(block, last, int8=True), last
        if runtimes:
            calls["accelerate, runtimes"] = se.accelerate(block, last, runtimes=True), last
            calls["accelerate, int8, runtimes"] = (
                se.accelerate(block, last, int8=True, runtimes=True),
                last,
            )
    return {key: functools.partial(*call) for key, call in calls.items()}, fast.backend


def _converted(module: Any, change: Callable[[Tensor], Tensor]) -> nn.Module:
    """NNCF's modules ignore `.to()`: their tensors are in a dict of keyword arguments."""
    if isinstance(module, nn.Sequential):
        return nn.Sequential(*(_converted(part, change) for part in module))
    twin = copy.copy(module)
    twin.kwargs = {
        k: change(v.detach()) if isinstance(v, Tensor) else v for k, v in module.kwargs.items()
    }
    return twin


def matmul_rate(dtype: torch.dtype, args: argparse.Namespace) -> float:
    size = 64 if args.quick else 4096 if args.device.type == "cuda" else 1024
    matrix = torch.randn(size, size, device=args.device).to(dtype)
    return 2 * size**3 / race({"": lambda: matrix @ matrix}, args.device, 3)[""].median / 1e9
