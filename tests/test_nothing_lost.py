"""Files are whole or refused, run no code unasked, and the user's models stay as they were."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import subgraph_extract as se
from subgraph_extract.cli import main

from .helpers import Small, calibrated, images, rounded, unchanged

QUIET = {"runtime": "onnxruntime", "progress": False}


@pytest.fixture(scope="module")
def placed():
    torch.manual_seed(0)
    model, data = Small(), [images(4) for _ in range(4)]
    return model, se.retarget(model, rounded(model, 7), data, timed=False, **QUIET)


def test_a_checkpoint_with_one_changed_bit_is_refused(placed, tmp_path):
    se.save(placed[1], file := tmp_path / "model.safetensors")
    se.load(placed[0], file)
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    with pytest.raises(se.ExtractionError, match="checksum"):
        se.load(placed[0], file)


def test_a_checkpoint_is_on_the_disk_before_it_has_its_name(placed, tmp_path, monkeypatch):
    file, synced = tmp_path / "model.safetensors", []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_size, file.exists()))
    )
    se.save(placed[1], file)
    assert synced == [(file.stat().st_size, False)]


def test_a_journal_of_other_geometry_is_refused(tmp_path):
    model, data = nn.Sequential(nn.Conv2d(3, 4, 3)).eval(), [images() for _ in range(4)]
    quantized = rounded(model)
    calibrated(model, quantized, data, resume=tmp_path / "journal")
    model[0].dilation = quantized[0].dilation = 2, 2
    with pytest.raises(se.ExtractionError, match="model"):
        calibrated(model, quantized, data, resume=tmp_path / "journal")


def test_a_metric_cannot_change_the_models():
    def metric(candidate):
        for tensor in candidate.state_dict().values():
            tensor.zero_()
        return 1.0

    model, data = Small(), [images(4) for _ in range(4)]
    with unchanged(model, quantized := rounded(model, 7)):
        se.recover(model, quantized, data, metric=metric, max_drop=1, **QUIET)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_program_runs_its_pickle_only_if_allowed(tmp_path, capsys):
    program = torch.export.export(nn.Linear(2, 2), (x := torch.randn(2, 2),))
    program._example_inputs = (x,), {"extra": Touches(marker := tmp_path / "marker")}
    torch.export.save(program, file := tmp_path / "model.pt2")
    assert main(["list", str(file)]) == 2 and not marker.exists()
    assert "--allow-pickle" in capsys.readouterr().err
    main(["list", str(file), "--allow-pickle"])
    assert marker.exists()
