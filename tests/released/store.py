"""`python -m tests.released.store FOLDER`, at a release: writes what its users may have stored."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import torch
from timm.layers import Conv2dSame
from torch import nn

import subgraph_extract as se
from subgraph_extract.cli import main
from subgraph_extract.cli.quantize import quantize
from subgraph_extract.speed import kernels

from ..cases import BatchNormSiLU, DynamicSamePad
from ..helpers import Small, pt2e, randomised
from ..test_promises import BranchingSamePad
from .net import Net

MODES = ("frozen", "folded")


def extracted(graph, label, x, source):
    """Each block and the whole region in both modes, with an input for it."""
    seen = next(se.capture(source, [x]))
    for mode in MODES:
        yield f"{label} {mode} ", se.extract_model(graph, [""], [""], batchnorm=mode), x
        for name, block in se.extract_layers(graph, batchnorm=mode).items():
            yield f"{label} {mode} {name}", block, seen[name][0]


def accelerated(x):
    layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    quantized = quantize(randomised(layers), [x], "w4a8")
    entering = next(se.capture(quantized, [x]))["0"][0]
    for name in ("ChannelsLast", "Pointwise", "Prepacked", "Int8", "CudaGraph"):
        block = se.extract_layers(quantized, x, batchnorm="folded")["0"]
        yield name, getattr(kernels, name)(block, entering), entering
    yield "winner", se.accelerate(block, entering), entering


def interface():
    offered = {name: getattr(se, name) for name in se.__all__}
    offered |= {f"nncf.{name}": getattr(se.nncf, name) for name in se.nncf.__all__}

    def parameters(call):
        found = inspect.signature(call).parameters.values()
        return [[p.name, p.kind.name, repr(p.default)] for p in found]

    def in_help(pattern, *command):
        line = [sys.executable, "-m", "subgraph_extract", *command, "--help"]
        return sorted(set(re.findall(pattern, subprocess.check_output(line, text=True), re.M)))

    classes = {name: vars(kind) for name, kind in offered.items() if inspect.isclass(kind)}
    return {
        "calls": {name: parameters(f) for name, f in offered.items() if inspect.isfunction(f)},
        "classes": {name: [a for a in found if a[0] != "_"] for name, found in classes.items()},
        "flags": {name: in_help(r"^  (--[a-z-]+)", name) for name in in_help(r"^    (\w+)")},
    }


@torch.no_grad()
def store(folder):
    torch.manual_seed(0)
    model, x = Net().eval(), torch.randn(2, 3, 9, 9)
    padded = nn.Sequential(
        Conv2dSame(3, 4, 3, stride=2),
        nn.BatchNorm2d(4),
        BranchingSamePad(3),
        DynamicSamePad(nn.Conv2d(4, 4, 3, 2)),
    )
    sources = {
        "nncf": quantize(model, [x], "w4a8"),
        "pt2e": pt2e(Small(), x),
        "same": randomised(padded),
    }
    graphs = {label: se.trace(source, x) for label, source in sources.items()}
    modules = [item for key in sources for item in extracted(graphs[key], key, x, sources[key])]
    states = {key: module.state_dict() for key, module, _ in modules}
    synced = se.convert_sync_batchnorm(nn.Sequential(BatchNormSiLU(3)).eval())
    modules += [*accelerated(x), ("model", se.fold_batchnorm(model, x), x), ("sync", synced, x)]
    reports = [se.compare(model, sources["nncf"], [x]), se.verify(model, x)]
    stored = {
        "modules": {key: (module, given, module(given)) for key, module, given in modules},
        "states": states,
        "graphs": graphs,
        "reports": [(report, report.to_json()) for report in reports],
        "source": model.state_dict(),
    }
    torch.save(stored, folder / "pickles.pt")
    torch.save(x, data := folder / "data.pt")
    for name in ("calibrated.pt", "calibrated.safetensors"):
        flags = ["--quantize", "w4a8", "--overwrite", "--data", data, "--output", folder / name]
        assert not main(["calibrate", "tests.released.net:Net", *map(str, flags)])
    data.unlink()
    (folder / "interface.json").write_text(json.dumps(interface()))


if __name__ == "__main__":
    store(Path(sys.argv[1]))
