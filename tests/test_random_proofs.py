"""Random quantized graphs, each exported right and with one planted fault.

`make test-proofs` tries 200. Whether a file is right is decided by ONNX's reference evaluator.
"""

import copy
import random
import warnings

import numpy as np
import onnx
import onnx_ir
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from torch import nn

import subgraph_extract as se
from subgraph_extract.deploy import runtimes
from subgraph_extract.support.tolerances import rms_error

from .helpers import rounded

RUNTIMES = ("onnxruntime", "openvino")
WIDTH = 6
OPERATORS = {
    "relu": torch.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "tanh": torch.tanh,
    "max pool": lambda y: F.max_pool2d(y, 3, 1, 1),
    "mean pool": lambda y: F.avg_pool2d(y, 3, 1, 1),
    "swapped halves": lambda y: torch.cat(y.chunk(2, 1)[::-1], 1),
    "none": lambda y: y,
}
TAILS = {
    "features": lambda y: y,
    "means": lambda y: y.mean((2, 3)),
    "boxes and scores": lambda y: torch.cat([640 * y[:, :4].sigmoid(), y[:, 4:].sigmoid()], 1),
    "the best": lambda y: y.flatten(1).topk(5),
}
TYPES = [(0, 255), (0, 255), (-128, 127), (0, 15), (0, 65535)]


class Quantizer(nn.Module):
    """It takes its range from the first tensor that it sees."""

    def __init__(self, rng):
        super().__init__()
        self.limits, self.scale, self.zero = rng.choice(TYPES), None, 0

    def forward(self, x):
        low, high = self.limits
        if self.scale is None:
            least, most = min(float(x.min()), 0.0), max(float(x.max()), 1e-3)
            self.scale = max(most, -least) / high if low else (most - least) / high
            self.zero = 0 if low else round(-least / self.scale)
        return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero, low, high)


class Unit(nn.Module):
    def __init__(self, rng):
        super().__init__()
        kernel, groups = rng.choice([(1, 1), (3, 1), (3, WIDTH)])
        self.conv = rounded(nn.Conv2d(WIDTH, WIDTH, kernel, padding=kernel // 2, groups=groups), 7)
        self.operator, self.adds = rng.choice(list(OPERATORS)), rng.random() < 0.3
        self.quantizer = Quantizer(rng)

    def forward(self, x):
        y = OPERATORS[self.operator](self.conv(x))
        return self.quantizer(y + x if self.adds else y)


class Random(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.first = Quantizer(rng)
        self.units = nn.Sequential(*(Unit(rng) for _ in range(rng.randrange(1, 5))))
        self.tail, self.gain = rng.choice(list(TAILS)), 1.0

    def forward(self, x):
        result = TAILS[self.tail](self.units(self.first(x)))
        if self.gain == 1:
            return tuple(result) if isinstance(result, tuple) else result
        if isinstance(result, tuple):
            return self.gain * result[0], result[1]
        kept = 4 if self.tail == "boxes and scores" else 0
        return torch.cat([result[:, :kept], self.gain * result[:, kept:]], 1)


def plant(model, kind, rng):
    """Returns how the name of the damaged place starts."""
    number = rng.randrange(len(model.units))
    unit, quantizer = model.units[number], model.units[number].quantizer
    low, high = quantizer.limits
    if kind == "weight":
        weights = unit.conv.parametrizations.weight
        first = weights.original.data[0].view(-1)
        first[0] -= 2 * weights[0].scale[0] * (1 if first[0] > 0 else -1)
    elif kind == "bias":
        unit.conv.bias.data[1] += 2 * quantizer.scale + 1e-3
    elif kind == "scale":
        quantizer.scale *= rng.choice([0.95, 1.05])
    elif kind == "zero point":  # Upwards from zero, it shows even after a ReLU.
        quantizer.zero += 2 if quantizer.zero < high - 2 else -2
    elif kind == "clip":
        quantizer.limits = (low, high - 2) if quantizer.zero < high - 2 else (low + 2, high)
    elif kind == "operator":
        unit.operator = "tanh" if unit.operator != "tanh" else "swapped halves"
    else:
        model.gain = 1.05
        return "output"
    return f"units.{number}.conv" if kind in ("weight", "bias") else f"units/{number}/quantizer"


def error(outputs, truth):
    """Of the first output: a choice among equal values may differ."""
    return rms_error(torch.as_tensor(np.array(outputs[0])), truth)


@torch.no_grad()
def trial(seed, path):
    """For each runtime: the verdict on a right file, and whether the damaged place came first."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, x = Random(rng).eval(), torch.randn(2, WIDTH, 6, 6)
    truth = torch.utils._pytree.tree_leaves(model(x))[0]
    se.export_onnx(model, x, path)
    file = onnx.load(path)
    literal = error(
        ReferenceEvaluator(file).run(None, {file.graph.input[0].name: x.numpy()}), truth
    )
    passed = []
    for runtime in RUNTIMES:
        if error(runtimes.named(runtime).session(path).run([x]), truth) <= max(2 * literal, 0.01):
            passed.append(se.verify_onnx(model, x, path, runtime=runtime).summary["cause"])
    kinds = ["weight", "bias", "scale", "zero point", "clip", "operator", "tail"]
    place = plant(damaged := copy.deepcopy(model), kind := kinds[seed % len(kinds)], rng)
    se.export_onnx(damaged, x, path)
    located, example = [], x if seed % 3 else torch.zeros_like(x)
    for runtime in RUNTIMES:
        proof = se.verify_onnx(model, example, path, runtime=runtime)
        assert not proof.ok, (seed, kind, runtime)
        located.append(next(row["name"] for row in proof if not row["ok"]).startswith(place))
    return passed, located


def test_no_damaged_file_passes_and_right_ones_do(request, path):
    causes, located = [], []
    for seed in range(request.config.option.proofs):
        with warnings.catch_warnings(action="ignore"):
            passed, found = trial(seed, path)
        causes += [cause and f"{seed}: {cause}" for cause in passed]
        located += found
    failed = list(filter(None, causes))
    print(f"{len(failed)} of {len(causes)} right files fail; {np.mean(located):.1%} are located")
    assert len(causes) > 0.9 * len(located) and len(failed) <= 0.02 * len(causes), failed
    assert np.mean(located) >= 0.95


@torch.no_grad()
def test_a_workaround_can_be_tried_on_a_file_that_has_it(path):
    model, x = Random(random.Random(0)).eval(), torch.randn(2, WIDTH, 6, 6)
    model.first.limits = 0, 65535
    truth = torch.utils._pytree.tree_leaves(model(x))[0]
    se.export_onnx(model, x, path)
    tried = []
    for bug in runtimes.named("openvino").known_bugs:
        if bug.workaround((file := onnx_ir.load(path)).graph):
            outputs = ReferenceEvaluator(onnx_ir.to_proto(file)).run(
                None, {file.graph.inputs[0].name: x.numpy()}
            )
            assert error(outputs, truth) < 0.01
            tried.append(bug.cause)
    assert any("16-bit" in cause for cause in tried)
