"""Random models, with all that makes a recording doubtful. No result may differ from the source.

Each is written out as Python, as a user's would be. `make test-random` tries 10,000.
"""

import contextlib
import copy
import itertools
import linecache
import random
import types
import warnings

import torch
from torch import nn

import subgraph_extract as se

from .helpers import close, flat, randomised, unchanged, whole

# `{a}` and `{b}` are earlier values, `{y}` is the new one, and `{k}` picks a layer.
STEPS = [
    *["{y} = self.bn{k}(self.conv{k}({a}))"] * 4,
    "{y} = self.pair{k}({a})",
    "{y} = self.pair{k}({a})",
    "{y} = self.conv{k}({a})",
    "{y} = self.conv{k}({a}); {y} = self.bn{k}({y})",
    "{y} = self.bn{k}({a})",
    "{y} = self.pair{k}[{j}]({a})",
    "{y} = self.gate({a})",
    "{y} = self.gate({a})",
    "{y} = {a} + {b}.tanh()",
    "raw = self.conv{k}({a}); {y} = self.bn{k}(raw); {y} = raw if flag else {y}",
    "{y} = {a}.clone(); {y}[:, :1].mul_(2)",
    "{y} = {a}.clone(); nn.init.constant_({y}[:, 1], 0.5)",
    "{y} = {a} * 1; {y}.data.add_({b})",
    "{y} = {a} * 1; {y}.flatten(2).relu_()",
    "{y} = {a}.roll({a}.shape[2] // 3, 2) / {a}.shape[3] ** 0.5",
    "{y} = {a} * len({a}.split(4, 2))",
    "{y} = {a} + len(str({a}.shape[2]))",
    "{y} = {a} + {a}.stride(2) / 10",
    "{y} = {a} + torch.arange({a}.shape[3]).sin()",
    "{y} = {a} * ({a}.shape[0] if type({a}.shape[0]) is int else 0.3)",
    "{y} = {a} * {a}.mean().item()",
    "{y} = {a} + self.bn{k}.num_features",
    "self.log['seen'].append({a}); {y} = self.log['seen'].pop() + self.stats.gain",
    "self.stats.calls += 1; self.counts[0] += 1; {y} = {a}.sin()",
]
CONDITIONS = ["flag", "not flag", "{a}.mean() > 0", "{a}.shape[2] > 7", "{a}.shape[0] % 2"]


class Gate(nn.Module):
    """One of its branches uses a part that belongs to another module."""

    def __init__(self, shared):
        super().__init__()
        self.ways = nn.ModuleList([nn.Tanh(), nn.Sequential(shared, nn.Tanh())])

    def forward(self, x):
        return self.ways[int(x.mean() > 0)](x)


def shared_part(model, rng):
    k, tied = rng.randrange(3), nn.Conv2d(2, 2, 1)
    pair = model.get_submodule(f"pair{k}")
    tied.weight = pair[0].weight
    return rng.choice([*pair, tied, model.get_submodule(f"conv{k}"), model.get_submodule(f"bn{k}")])


def random_model(rng):
    def step(number):
        a, b = (f"v{rng.randrange(max(0, number - 2), number)}" for _ in range(2))
        fields = {"a": a, "b": b, "y": f"v{number}", "k": rng.randrange(3), "j": rng.randrange(2)}
        return rng.choice(STEPS).format(**fields), rng.choice(CONDITIONS).format(**fields)

    lines, count = [], rng.randrange(1, 6)
    for number in range(1, count + 1):
        (first, condition), (second, _) = step(number), step(number)
        branches = [f"if {condition}:", f"    {first}", "else:", f"    {second}"]
        lines += branches if rng.random() < 0.25 else [first]
    flag = ", flag=False" if "flag" in "".join(lines) else ""
    source = "\n    ".join([f"def forward(self, v0{flag}):", *lines, f"return v{count}, v1"])
    file = f"<random {hash(source)}>"  # Folding reads the source.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names := {"torch": torch, "nn": nn})
    model = type("Random", (nn.Module,), {"forward": names["forward"]})()
    for k in range(3):
        model.add_module(f"conv{k}", nn.Conv2d(2, 2, 3, padding=1))
        model.add_module(f"bn{k}", nn.BatchNorm2d(2))
        model.add_module(f"pair{k}", nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)))
    if "gate" in source:
        model.gate = Gate(shared_part(model, rng))
    model.log, model.counts = {"seen": []}, [0]
    model.stats = types.SimpleNamespace(calls=0, gain=0.5)
    return randomised(model), source, bool(flag)


@torch.no_grad()
def check(seed):
    """Returns how many results were compared rather than refused."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, source, has_flag = random_model(rng)
    print(source)
    x, truth = torch.randn(2, 2, 8, 8) + rng.choice([-1, 1]), copy.deepcopy(model)
    others = [torch.randn_like(x), -x, torch.randn(3, 2, 6, 9), torch.randn(1, 2, 12, 5)]
    compared = 0
    with unchanged(model), contextlib.suppress(se.ExtractionError):
        region = whole(model, x, batchnorm=rng.choice(["frozen", "folded"]))
        for other in (x, *others):
            with contextlib.suppress(se.GuardError):
                close(flat(region(other)), flat(truth(other)))
                compared += 1
    with unchanged(model), warnings.catch_warnings(action="ignore"):
        folded = se.fold_batchnorm(model, x)
    for other, flags in itertools.product(others, [{}, {"flag": True}] if has_flag else [{}]):
        close(flat(folded(other, **flags)), flat(truth(other, **flags)))
    assert (model.log, model.counts, model.stats.calls) == ({"seen": []}, [0], 0)
    return compared


def test_no_random_graph_is_wrong(request, capsys):
    count, compared = request.config.option.graphs, 0
    for seed in range(count):
        capsys.readouterr()  # Only the source of a model that fails is shown.
        compared += check(seed)
    assert compared > 3 * count
