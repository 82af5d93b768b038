"""`python -m tests.released.store FOLDER`, at a release: writes what its users may have stored."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from timm.layers import Conv2dSame
from torch import nn

import subgraph_extract as se
from subgraph_extract.cli import main
from subgraph_extract.cli.quantize import quantize
from subgraph_extract.extract.nncf_models import compress

from ..cases import BatchNormSiLU, DynamicSamePad
from ..helpers import Small, pt2e, randomised
from ..test_accelerate import favour
from ..test_promises import BranchingSamePad
from .net import Counting, Dense, Net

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
    block = se.extract_layers(quantized, x, batchnorm="folded")["0"]
    for backend in ("channels_last", "matmul", "prepacked", "int8"):
        with pytest.MonkeyPatch.context() as patch:
            favour(patch, backend)
            yield f"accelerated {backend}", se.accelerate(block, entering, int8=True), entering
    yield "winner", se.accelerate(block, entering), entering


def with_engines(model, quantized, x):
    """None has integer kernels, whose rounding of ties depends on the processor."""
    block = se.extract_layers(model, x)["conv"]
    subjects = [("model", "kernels", model), ("nncf", "folded", quantized)]
    for label, backend, subject in [*subjects, ("block", "onnxruntime", block)]:
        with pytest.MonkeyPatch.context() as patch:
            favour(patch, backend)
            fast = se.accelerate(subject, x, runtimes=True)
        assert fast.backend == backend
        yield f"accelerated {label}", fast, x


def with_placements(model, quantized, x, folder):
    """Each is saved as a checkpoint too, beside its outputs."""
    data, options = list(torch.randn(4, *x.shape)), {"runtime": "onnxruntime", "progress": False}
    placed = se.retarget(model, quantized, data, timed=False, **options)
    recovered = se.recover(model, placed, data, output_sqnr=40, **options)
    ours = se.quantize(model, data, **options)
    for label, result in {"retargeted": placed, "recovered": recovered, "ours": ours}.items():
        se.save(result, folder / f"{label}.placed.safetensors")
        yield label, result, x
    with pytest.MonkeyPatch.context() as patch:
        favour(patch, "folded")
        yield "frozen", se.accelerate(placed, x, frozen=True), x


def reports_of(model, quantized, x, scratch):
    data = list(torch.randn(4, *x.shape))
    yield se.compare(model, quantized, [x])
    yield se.verify(model, x)
    yield se.sensitivity(model, quantized, data)
    yield se.calibrate(model, quantized, data, progress=False).calibration_report
    yield se.allocate_bits(model, quantized, data, average_bits=4, progress=False).allocation_report
    se.export_onnx(plain := Small(), x, scratch)
    yield se.verify_onnx(plain, x, scratch)
    scratch.unlink()


def with_numbers(folder):
    """A checkpoint whose result has a Python number, and what that gives for another batch size."""
    data, x = [torch.randn(8, 32)], torch.randn(3, 32)
    quantized = se.quantize(Counting().eval(), data, runtime="onnxruntime", progress=False)
    se.save(quantized, folder / "counting.safetensors")
    return x, quantized(x)


def report_files(model, x, folder):
    data, scratch = list(torch.randn(4, *x.shape)), folder / "scratch.onnx"
    shipped = se.ship(model, data, scratch, output_sqnr=20, runtime="onnxruntime", progress=False)
    scratch.unlink()
    for name, report in {"ship": shipped, "profile": se.profile(model, x)}.items():
        (folder / f"{name}.report.json").write_text(report.to_json())


def checkpoint(model, x, path, *flags):
    torch.save(x, data := path.with_name("data.pt"))
    files = ["--overwrite", "--data", str(data), "--output", str(path)]
    assert not main(["calibrate", f"tests.released.net:{model}", *flags, *files])
    data.unlink()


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
    folder.mkdir(exist_ok=True)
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
    rows = torch.randn(8, 32)
    graphs["packed"] = se.trace(packed := compress(Dense().eval(), rows, 16), rows)
    modules += extracted(graphs["packed"], "packed", rows, packed)
    states = {key: module.state_dict() for key, module, _ in modules}
    synced = se.convert_sync_batchnorm(nn.Sequential(BatchNormSiLU(3)).eval())
    modules += [*accelerated(x), ("model", se.fold_batchnorm(model, x), x), ("sync", synced, x)]
    modules += with_engines(model, sources["nncf"], x)
    modules += (placed := list(with_placements(model, sources["nncf"], x, folder)))
    reports = list(reports_of(model, sources["nncf"], x, folder / "scratch.onnx"))
    reports += [placed[0][1].retarget_report, placed[1][1].recovery_report]
    stored = {
        "modules": {key: (module, given, module(given)) for key, module, given in modules},
        "states": states,
        "graphs": graphs,
        "reports": [(report, report.to_json()) for report in reports],
        "quantizers": {key: graphs[key].quantizers for key in ("nncf", "packed")},
        "source": model.state_dict(),
        "counting": with_numbers(folder),
    }
    report_files(model, x, folder)
    torch.save(stored, folder / "pickles.pt")
    for name in ("calibrated.pt", "calibrated.safetensors"):
        checkpoint("Net", x, folder / name, "--quantize", "w4a8")
    checkpoint("Dense", rows, folder / "packed.pt", "--quantize", "int4", "--group-size", "16")
    (folder / "interface.json").write_text(json.dumps(interface()))


if __name__ == "__main__":
    store(Path(sys.argv[1]))
