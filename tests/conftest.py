import contextlib
import functools
import gc
import json
import os

os.environ.setdefault("NNCF_CI", "1")
os.environ.setdefault("NNCF_EXTENSION_LOAD_TIMEOUT", "900")

import pytest
import torch

from subgraph_extract.cli import main

from . import second_device


def pytest_addoption(parser):
    parser.addoption("--second-device", action="store_true", help="run on a stand-in for a GPU")
    parser.addoption("--all-families", action="store_true", help="not just a few architectures")
    parser.addoption("--proofs", type=int, default=7, help="how many random files to prove")
    parser.addoption("--pipelines", type=int, default=30, help="how many random graphs to tune")
    parser.addoption("--graphs", type=int, default=150, help="how many random graphs to try")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        names = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        if metafunc.config.option.second_device:
            names = [second_device.NAME]
        metafunc.parametrize("device", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.option.second_device:
        second_device.register()
        items[:] = [item for item in items if "device" in item.fixturenames]


@pytest.fixture(scope="session", autouse=True)
def quick():
    """Spares the tests two costs that change no result."""
    gc.freeze()  # Or each full collection walks all that was imported.
    gc.set_threshold(20_000)
    with contextlib.suppress(ImportError, AttributeError):
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        # torch parses every ONNX operator again for each export.
        ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture
def path(tmp_path):
    return tmp_path / "module.onnx"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder. Gives the JSON report, or else the error."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main([*line.split(), "--json"]) == status, capsys.readouterr().err
        out, run.err = capsys.readouterr()
        assert "Traceback" not in run.err
        return run.err if status == 2 else json.loads(out)

    return run
