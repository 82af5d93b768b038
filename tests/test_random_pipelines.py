"""Random small graphs, all the way from quantizing to the runtime.

`make test-pipelines` tries 150.
"""

import random
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import subgraph_extract as se

from .helpers import RUNTIMES, by_extremes, nncf_quantized, randomised, served, sqnr

WIDTH = 8
ACTIVATIONS = [nn.ReLU, nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.GELU, nn.Tanh, nn.Identity]
JOINS = {
    "none": lambda unit, x, y: y,
    "add": lambda unit, x, y: x + y,
    "concatenate": lambda unit, x, y: unit.mix(torch.cat([x, y], 1)),
    "gate": lambda unit, x, y: y * unit.mix(torch.cat([x, y], 1).mean((2, 3), True)).sigmoid(),
    "max pool": lambda unit, x, y: F.max_pool2d(y, 3, 1, 1),
    "mean pool": lambda unit, x, y: F.avg_pool2d(y, 3, 1, 1),
}
HEADS = {
    "features": lambda head, y: y,
    "classes": lambda head, y: head(y.mean((2, 3))),
    "peaks": lambda head, y: head(F.adaptive_max_pool2d(y, 1).flatten(1)),
    "mask": lambda head, y: y.sigmoid(),
}


class Unit(nn.Module):
    def __init__(self, rng):
        super().__init__()
        size, groups = rng.choice([(1, 1), (3, 1), (3, WIDTH)])
        self.conv = nn.Conv2d(WIDTH, WIDTH, size, padding=size // 2, groups=groups)
        self.norm = nn.BatchNorm2d(WIDTH) if rng.random() < 0.6 else nn.Identity()
        self.activation, self.join = rng.choice(ACTIVATIONS)(), rng.choice(list(JOINS))
        self.mix = nn.Conv2d(2 * WIDTH, WIDTH, 1)

    def forward(self, x):
        return JOINS[self.join](self, x, self.activation(self.norm(self.conv(x))))


class Random(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, WIDTH, 3, padding=1), nn.Linear(WIDTH, 5)
        self.units = nn.Sequential(*(Unit(rng) for _ in range(rng.randrange(1, 5))))
        self.kind = rng.choice(list(HEADS))

    def forward(self, x):
        return HEADS[self.kind](self.head, self.units(self.stem(x)))


def pictures(batches):
    """They differ in colour and contrast, and a few have a bright spot."""
    x = torch.randn(count := 16 * batches, 3, 8, 8) * (0.3 * torch.randn(count, 1, 1, 1)).exp()
    x[::8, :, 2:4, 2:4] += 4
    return list((x + torch.randn(count, 3, 1, 1)).split(16))


@torch.no_grad()
def trial(seed, folder):
    """How many decibels `retarget` loses on fresh data."""
    rng, runtime = random.Random(seed), RUNTIMES[seed % 3 == 2]
    torch.manual_seed(seed)
    model, data, fresh = randomised(Random(rng)), pictures(6), pictures(4)
    quantized = (by_extremes if seed % 5 else nncf_quantized)(model, data)
    options = {"runtime": runtime, "progress": False}
    placed = se.retarget(model, quantized, data, timed=False, **options)
    given, kept = (sqnr(x, model, fresh) for x in (quantized, placed))
    better = se.recover(model, placed, data, output_sqnr=kept + rng.choice([-6, 2]), **options)
    se.save(better, folder / "model.safetensors")
    loaded = se.load(model, folder / "model.safetensors")
    assert torch.equal(loaded(fresh[0]), better(fresh[0]))
    se.export_onnx(loaded, data[0], path := folder / "model.onnx", runtime=runtime)
    proof = se.verify_onnx(loaded, fresh[0], path, runtime=runtime)
    assert proof.ok, proof.summary["cause"]
    assert sqnr(served(path, runtime), model, fresh) > min(sqnr(loaded, model, fresh), 60) - 1.5
    return given - kept


def test_none_is_wrong_or_refused_and_few_lose_much(request, tmp_path):
    losses = {}
    for seed in range(request.config.option.pipelines):
        try:
            with warnings.catch_warnings(action="ignore"):
                losses[seed] = trial(seed, tmp_path)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    large = {seed: round(loss, 1) for seed, loss in losses.items() if loss > 6}
    print(f"{len(large)} of {len(losses)} lose over 6 dB: {large}")
    assert len(large) <= len(losses) / 30, large
