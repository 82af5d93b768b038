"""Each layer's parity and latency, and whether either got worse than in a baseline."""

import contextlib
import copy
import importlib.metadata
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..analysis.verify import Parity, verify
from ..errors import ExtractionError
from ..extract.block import Block
from ..extract.extraction import extract_layers
from ..report import Report, Row
from ..support.files import PathLike
from ..support.inputs import Inputs, Model, Spec
from ..support.memory import on_out_of_memory
from ..support.state import grad_mode, under
from ..support.timing import peak_bytes, race
from .slowdown import NOISE, Rows, slowdowns, timed


@on_out_of_memory("the example's batch size")
def profile(
    model: Model,
    example_inputs: Inputs,
    *,
    batchnorm: str = "frozen",
    tolerance: float | None = None,
    baseline: Report | PathLike | None = None,
) -> Parity:
    """A row for each layer, with its error as `verify` has it, its latency and its memory.

    The report's `ok` is false if a layer is out of `tolerance`, or is slower than in the `baseline`
    by more than the noise. Times are not compared with those of another machine or version.
    """
    blocks = extract_layers(model, example_inputs, batchnorm=batchnorm)
    parity = verify(model, example_inputs, batchnorm=batchnorm, blocks=blocks)
    return profile_of(parity, blocks, batchnorm, tolerance, baseline)


@under(grad_mode(False))
def profile_of(
    parity: Report, blocks: Mapping[str, Block], batchnorm: str, tolerance: Any, baseline: Any
) -> Parity:
    if not (tolerance is None or (isinstance(tolerance, int | float) and tolerance >= 0)):
        raise ExtractionError(f"tolerance must be a number, 0 or more, not {tolerance!r}.")
    device = next((x.weight.device for x in blocks.values()), torch.device("cpu"))
    summary, inputs = environment(device), {name: _input_for(x) for name, x in blocks.items()}
    summary["dtypes"] = sorted({str(x.dtype).removeprefix("torch.") for x in inputs.values()})
    summary["batchnorm"] = batchnorm
    earlier, summary["baseline"] = _comparable(baseline, summary, inputs)
    times = timed(blocks, inputs, earlier)
    (each, total), rows = slowdowns(times, earlier), []
    for (name, block), checked in zip(blocks.items(), parity, strict=True):
        rows.append(row := checked | block_row(block, inputs[name], 3) | times[name])
        limit = row["tolerance"] if tolerance is None else tolerance
        row |= {"tolerance": limit, "ok": row["error"] <= limit and each.get(name, 0) <= NOISE}
        row["gflop_s"] = block.layer.flops and block.layer.flops / row["forward_ms"] / 1e6
        if baseline is not None:
            row["slowdown"] = each.get(name)
    summary["forward_ms"] = sum(row["forward_ms"] for row in rows)
    if earlier:
        summary["slowdown"] = total
    is_ok = bool(rows) and all(row["ok"] for row in rows) and total <= NOISE
    return Parity(rows, parity.skipped, **summary, ok=is_ok)


def block_row(block: Block, x: Tensor, rounds: int = 7) -> Row:
    """The backward pass is for the gradients of the input and the parameters."""
    trained = copy.deepcopy(block).requires_grad_()
    with torch.enable_grad():
        leaf = x.detach().clone().requires_grad_()
        y, wanted = trained(leaf), [leaf, *trained.parameters()]
    upstream = torch.ones_like(y)
    works = {
        "forward": lambda: block(x),
        "backward": lambda: torch.autograd.grad(y, wanted, upstream, retain_graph=True),
    }
    forward, backward = race(works, x.device, rounds).values()
    flops = block.layer.flops
    return {
        "name": block.layer.name,
        "input": tuple(x.shape),
        "forward_ms": forward.median * 1e3,
        "spread_ms": forward.spread * 1e3,
        "backward_ms": backward.median * 1e3,
        "gflop_s": flops and flops / forward.median / 1e9,
        "weight_mb": sum(tensor.nbytes for tensor in block.state_dict().values()) / 1e6,
        "peak_mb": peak_bytes(works["forward"], x.device) / 1e6,
    }


def environment(device: torch.device) -> dict[str, Any]:
    """All that times depend on, beside the model."""
    machine = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        machine = (
            Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip("\t :")
        )
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else machine
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["subgraph-extract"] = importlib.metadata.version("subgraph-extract")
    return {
        "device": str(device),
        "machine": machine,
        "threads": torch.get_num_threads(),
        "versions": versions,
    }


def _input_for(block: Block) -> Tensor:
    return Spec(block.layer.input_shape or (), block.weight.dtype).sample(block.weight.device)


def _comparable(
    baseline: Any, here: dict[str, Any], inputs: dict[str, Tensor]
) -> tuple[Rows, str | None]:
    """The baseline's rows, if they compare with this run's, and what is compared."""
    if baseline is None:
        return {}, None
    report = baseline if isinstance(baseline, Report) else Report.load(baseline)
    if not all(_is_time(x.get("forward_ms")) and "input" in x for x in report):
        raise ExtractionError("The baseline has no times. Pass a report that profile gave.")
    shapes = {(name, tuple(x.shape)) for name, x in inputs.items()}
    known = {x["name"] for x in report if (x["name"], tuple(x["input"])) in shapes}
    if not known:
        raise ExtractionError(
            "The baseline has no layer with the name and the input shape of one here. "
            "Profile the same model on inputs of the same size, or make a new baseline."
        )
    if other := [key for key in here if report.summary.get(key) != here[key]]:
        said = "; ".join(f"{key} {report.summary.get(key, 'unknown')}" for key in other)
        return {}, f"only parity is compared, as it is from another setting: {said}"
    said = "parity and times are compared"
    if new := [name for name in inputs if name not in known]:
        said += f", but it has no time for {len(new)} of the layers, such as {new[0]!r}"
    if gone := [row["name"] for row in report if row["name"] not in inputs]:
        said += f". This model lacks {len(gone)} of its layers, such as {gone[0]!r}"
    if not all(_is_time(x.get("bare_ms")) and "call" in x for x in report):
        raise ExtractionError("The baseline lacks the columns bare_ms and call. Make a new one.")
    return {row["name"]: row for row in report}, said


def _is_time(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0
