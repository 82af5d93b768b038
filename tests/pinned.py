"""Seeded runs whose integers, grids and figures are stored, so that no change moves them unseen.

`python -m tests.pinned` stores them anew. Do that only in a commit that means to change them.
The models are in float64, where the processor's order of sums flips no rounding.
"""

import json
import warnings
import zlib
from pathlib import Path

import torch
from torch import nn

import subgraph_extract as se

from .helpers import Net, Rounder, Small, rounded

STORED = Path(__file__).with_suffix(".json")
QUIET = {"progress": False}


def separable():
    def forward(m, x):
        y = m.up(x)
        y = y + m.depthwise(y)
        return m.fc(m.mix(torch.cat([y, m.side(x)], 1)).mean((2, 3)))

    def unit(*sizes, activation=nn.ReLU, **options):
        return nn.Sequential(nn.Conv2d(*sizes, **options), nn.BatchNorm2d(sizes[1]), activation())

    parts = {"up": unit(3, 8, 1), "depthwise": unit(8, 8, 3, padding=1, groups=8)}
    parts |= {"side": unit(3, 4, 1, activation=nn.SiLU), "mix": unit(12, 8, 3)}
    return Net(forward, **parts, fc=nn.Linear(8, 6))


def problem(make, bits, batches=8):
    torch.manual_seed(0)
    model = make()
    quantized = rounded(model, bits)
    for layer in [x for x in quantized.modules() if isinstance(x, nn.Conv2d | nn.Linear)]:
        layer.entering = Rounder(0.04).eval()
        layer.register_forward_pre_hook(lambda layer, args: layer.entering(args[0]))
    data = [(torch.randint(-99, 99, (4, 3, 8, 8)) / 64).double() for _ in range(batches)]
    for tensor in (*model.parameters(), *quantized.parameters()):
        tensor.data = tensor.data.double()
    for norm in (x for m in (model, quantized) for x in m.modules() if hasattr(x, "running_var")):
        norm.double()
    return model, quantized, data


def facts(model, data, report):
    found = {}
    for name, quantizer in se.trace(model, data[0]).quantizers.items():
        grid = quantizer.grid
        found[name] = [grid.qmin, grid.qmax, float(grid.scale.sum()), int(grid.zero_point.sum())]
        if quantizer.role == "weight":
            found[name].append(str(zlib.crc32(grid.integers().contiguous().numpy())))
    figures = {k: x for k, x in report.summary.items() if isinstance(x, int | float | str)}
    return found | figures | {"rows": len(report)}


def calibrating(steps, batches):
    given = problem(Small, 4, batches)
    result = se.calibrate(*given, steps=steps, **QUIET)
    return facts(result, given[2], result.calibration_report)


def allocating():
    model, quantized, data = problem(separable, 4)
    quantized = se.retarget(model, quantized, data, runtime="openvino", timed=False, **QUIET)
    result = se.allocate_bits(model, quantized, data, average_bits=4, **QUIET)
    return facts(result, data, result.allocation_report)


def retargeting(runtime):
    given = problem(separable, 8)
    result = se.retarget(*given, runtime=runtime, timed=False, **QUIET)
    return facts(result, given[2], result.retarget_report)


def recovering(runtime):
    model, quantized, data = problem(separable, 4, 16)
    if runtime:
        quantized = se.retarget(model, quantized, data, runtime=runtime, timed=False, **QUIET)
    result = se.recover(model, quantized, data, output_sqnr=44, runtime=runtime, **QUIET)
    return facts(result, data, result.recovery_report)


def ranking():
    report = se.sensitivity(*problem(separable, 4))
    return {row["name"]: [row["output_sqnr"], row["cause"], row["gain"]] for row in report}


RUNS = {
    "calibrate": lambda: calibrating(["rounding", "bias"], 8),
    "calibrate, two batches": lambda: calibrating(["scales", "rounding", "bias"], 2),
    "calibrate, with ranges": lambda: calibrating(["ranges", "scales", "rounding", "bias"], 8),
    "allocate_bits": allocating,
    "sensitivity": ranking,
    "retarget, onnxruntime": lambda: retargeting("onnxruntime"),
    "retarget, openvino": lambda: retargeting("openvino"),
    "retarget, tensorrt": lambda: retargeting("tensorrt"),
    "recover": lambda: recovering(None),
    "recover, retargeted": lambda: recovering("onnxruntime"),
}

if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        lines = (f"{json.dumps(name)}: {json.dumps(run())}" for name, run in RUNS.items())
        STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
