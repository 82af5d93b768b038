"""What each release stored still opens, and what it offered is still there.

Each folder in `released/` was written by `released/store.py`, at the commit that names it.
"""

import copy
import dataclasses
import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import subgraph_extract as se
from subgraph_extract.cli import main
from subgraph_extract.extract.nncf_models import compress

from .helpers import close
from .released.net import Counting, Dense, Net
from .released.store import interface
from .test_onnx import run

RELEASED = Path(__file__).with_name("released")
FOLDERS = sorted(path.parent for path in RELEASED.glob("*/interface.json"))


def release_of(file):
    return file.parent.name


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def stored(folder):
    return torch.load(folder / "pickles.pt", weights_only=False)


@torch.no_grad()
def test_modules_compute_what_they_did(stored):
    for key, (module, x, y) in stored["modules"].items():
        for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            close(twin(x), y, 1e-5)
        assert repr(module)
        if key.startswith("accelerated") or key in ("ChannelsLast", "Pointwise", "Prepacked"):
            holder = module if key.startswith("accelerated") else module.block
            assert holder._dispatcher.engine.backend == holder.backend != "block"


def test_state_dicts_load_into_fresh_modules(stored):
    for key, state in stored["states"].items():
        label, mode, name = key.split(" ")
        graph = stored["graphs"][label]
        if name:
            fresh = se.extract_layers(graph, batchnorm=mode)[name]
        else:
            fresh = se.extract_model(graph, [""], [""], batchnorm=mode)
        fresh.load_state_dict(state)
        _, x, y = stored["modules"][key]
        close(fresh(x), y, 1e-5)


def test_stored_modules_go_through_todays_calls(stored, tmp_path):
    block, x, _ = stored["modules"]["nncf folded conv"]
    assert block.grid.bits == 4 and block.layer.input_grid.bits == 8
    prepacked = next(key for key in stored["modules"] if key.lower().endswith("prepacked"))
    for key in ("nncf folded conv", "nncf frozen ", prepacked):
        se.export_onnx(stored["modules"][key][0], x, tmp_path / "module.onnx")


def test_grids_keep_their_integers(stored):
    block = stored["modules"]["nncf frozen conv"][0]
    scale, zero = block.layer.grid.broadcast(block.weight)
    close((block.layer.grid.integers() - zero) * scale, block.weight)


def test_no_field_is_left_under_an_old_name(stored):
    records = []

    class Finder(pickle.Pickler):
        def persistent_id(self, value):
            if dataclasses.is_dataclass(type(value)):
                records.append(value)

    Finder(io.BytesIO()).dump(stored)
    assert {se.Grid, se.Layer} <= set(map(type, records))
    for record in records:
        known = {field.name for field in dataclasses.fields(record)} | set(dir(type(record)))
        assert vars(record).keys() <= known, type(record)


def test_reports_keep_their_json(stored):
    for report, text in stored["reports"]:
        assert json.loads(report.to_json()) == json.loads(text)
        assert all(row.get("label", row["name"]) in repr(report) for row in report)
    comparison, parity, *_ = (report for report, _ in stored["reports"])
    assert "<svg" in comparison.to_html() and parity.ok


def exported_from(file, model, x, path):
    """What the command line makes of a checkpoint, run on `x`."""
    shape = "x".join(map(str, x.shape))
    flags = ["--checkpoint", str(file), "--input-shape", shape, "--output", str(path)]
    assert main(["export", f"tests.released.net:{model}", *flags]) == 0
    return run(path, x)


@torch.no_grad()
@pytest.mark.parametrize("name", ["calibrated.pt", "calibrated.safetensors"])
def test_checkpoints(folder, name, path):
    """The truth is NNCF's own loading of the file."""
    from nncf.torch import load_from_config

    content, x = torch.load(folder / "calibrated.pt"), torch.randn(4, 3, 9, 9)
    model = load_from_config(Net().eval(), content["nncf_config"])
    is_safetensors = name.endswith("safetensors")
    model.load_state_dict(load_file(folder / name) if is_safetensors else content["state_dict"])
    close(exported_from(folder / name, "Net", x, path), model(x), 0.02)


@torch.no_grad()
@pytest.mark.parametrize("file", sorted(RELEASED.glob("*/packed.pt")), ids=release_of)
def test_packed_checkpoints(file, path):
    x = torch.randn(2, 32)
    model = compress(Dense().eval(), x, 16)
    untrained = model(x)
    model.load_state_dict(torch.load(file)["state_dict"])
    close(exported_from(file, "Dense", x, path), model(x), 5e-3)
    assert not torch.allclose(model(x), untrained, atol=0.05)


@torch.no_grad()
def test_checkpoints_with_a_placement(folder, stored):
    files = {file.name.partition(".")[0]: file for file in folder.glob("*.placed.safetensors")}
    assert files.keys() == stored["modules"].keys() & {"retargeted", "recovered", "ours"}
    for label, file in files.items():
        _, x, y = stored["modules"][label]
        close(se.load(Net(), file)(x), y, 1e-5)


@torch.no_grad()
@pytest.mark.parametrize("file", sorted(RELEASED.glob("*/counting.safetensors")), ids=release_of)
def test_checkpoints_with_python_numbers(file):
    x, (y, count) = torch.load(file.with_name("pickles.pt"), weights_only=False)["counting"]
    result = se.load(Counting(), file)(x)
    close(result[0], y, 1e-5)
    assert result[1] == count == len(x)


@pytest.mark.parametrize("file", sorted(RELEASED.glob("*/*.report.json")), ids=release_of)
def test_report_files_open_whole(file):
    assert json.loads(se.Report.load(file).to_json()) == json.loads(file.read_text())


NEW_DEFAULTS = {("export_onnx", "signed"): "None", ("export_onnx", "int4"): "None"}
"""Each has its upgrade step in the changelog."""


def test_interface(folder):
    before, now = json.loads((folder / "interface.json").read_text()), interface()
    for name, parameters in before["calls"].items():
        parameters = [[x, kind, NEW_DEFAULTS.get((name, x), old)] for x, kind, old in parameters]
        positional = [p for p in parameters if p[1] != "KEYWORD_ONLY"]
        assert now["calls"][name][: len(positional)] == positional, name
        assert all(p in now["calls"][name] for p in parameters), name
    for name, attributes in before["classes"].items():
        assert all(hasattr(getattr(se, name), attribute) for attribute in attributes), name
    for command, flags in before["flags"].items():
        assert set(flags) <= set(now["flags"][command]), command


def test_a_pickle_from_a_later_release_is_refused(stored, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("subgraph_extract.released.PICKLE_VERSION", 99)
        later = pickle.dumps(stored["modules"]["nncf folded conv"][0])
    with pytest.raises(se.ExtractionError, match="version 99"):
        pickle.loads(later)
