"""The benchmarks and examples run. Nothing here depends on how long they take."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import subgraph_extract as se
from benchmarks import __main__ as suite
from benchmarks import (
    calibration,
    common,
    gates,
    models,
    parity,
    quantization,
    recovery,
    retargeting,
    scaling,
    sensitivity,
    shipping,
    targets,
    verdicts,
    whole,
)
from examples import demo, fine_tune, reconstruct_block


@pytest.mark.parametrize("peers", [True, False])
def test_the_suite(peers, tmp_path, monkeypatch, device):
    if not peers:
        monkeypatch.setattr(common, "installed", lambda package: False)
    parts = ["--only", "parity", "latency", "extraction"]
    assert suite.main(["--quick", *parts, "--device", device.type, "--output", str(tmp_path)]) == 0
    written = json.loads((tmp_path / "suite.json").read_text())
    names = [row["name"] for row in written["results"]["latency: float32, batch 1"]["layers"]]
    assert "accelerate" in names and ("NNCF" in names) == peers
    assert written["versions"]["torch"] and (tmp_path / "latency.png").exists() == peers


def test_weights_that_cannot_be_downloaded_are_random_and_said_to_be(monkeypatch, capsys):
    def offline(name, pretrained=False, create=timm.create_model):
        if pretrained:
            raise ConnectionError("no route")
        return create(name)

    monkeypatch.setattr(timm, "create_model", offline)
    first, second = (models.pretrained("test_resnet").fc.weight for _ in range(2))
    assert torch.equal(first, second) and "seeded random" in capsys.readouterr().err


def test_parity_exits_non_zero_on_a_mismatch(tmp_path, monkeypatch):
    monkeypatch.setattr(common, "installed", lambda package: False)
    monkeypatch.setattr(se.Block, "after_layer", lambda self, y: y)
    assert parity.main(["--quick", "--output", str(tmp_path)]) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_where_there_is_none(capsys):
    with pytest.raises(SystemExit):
        suite.main(["--device", "cuda"])
    assert "no GPU" in capsys.readouterr().err


def with_images(tmp_path):
    for folder in ("calibration", "evaluation"):
        (tmp_path / folder).mkdir()
        for number in range(8):
            pixels = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / folder / f"{number}.jpg")
    return ["--quick", "--images", str(tmp_path), "--output", str(tmp_path)]


def test_calibration_and_sensitivity(tmp_path):
    calibration.main(flags := with_images(tmp_path))
    rows = json.loads((tmp_path / "calibration.json").read_text())["results"]["decoder:w4a8"][
        "layers"
    ]
    assert rows[-1]["sqnr"] > rows[1]["sqnr"]
    sensitivity.main(flags)
    (row,) = json.loads((tmp_path / "sensitivity.json").read_text())["results"]["sensitivity"][
        "layers"
    ]
    assert row["rank_correlation"] > 0.9 and row["rank_of_a_wide_range"] == 1


def test_retargeting_and_recovery(tmp_path):
    flags = with_images(tmp_path)
    assert retargeting.main(flags) == 0 and recovery.main(flags) == 0


def test_quantization(tmp_path):
    assert quantization.main(with_images(tmp_path)) == 0
    (run,) = json.loads((tmp_path / "quantization.json").read_text())["results"].values()
    assert run["proved"] and run["layers"][1]["sqnr_to_simulated"] > 35


def test_targets_and_verdicts(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "pretrained", lambda name: timm.create_model(name).eval())
    assert targets.main(with_images(tmp_path)) == 0
    assert verdicts.main(["--quick", "--output", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "verdicts.json").read_text())["results"]["verdicts"]["layers"]
    assert all(abs(row["median_gap"]) < 10 for row in rows)


def test_scaling(tmp_path):
    assert scaling.main(["--quick", "--output", str(tmp_path)]) == 0
    assert (
        len(json.loads((tmp_path / "scaling.json").read_text())["results"]["scaling"]["layers"])
        == 7
    )


def test_shipping(tmp_path):
    assert shipping.main(["--quick", "--toolkits", "nncf", "--output", str(tmp_path)]) == 0


def test_whole_models(tmp_path, device, monkeypatch):
    monkeypatch.setattr(common, "installed", lambda package: package == "nncf")
    whole.main(["--quick", "--device", device.type, "--output", str(tmp_path)])
    results = json.loads((tmp_path / "whole.json").read_text())["results"]
    assert len(results) == 2 and all(x["layers"][1]["backend"] for x in results.values())


def test_demo(capsys):
    assert demo.main(8) == 0
    assert "proved in onnxruntime" in capsys.readouterr().out


def test_gates(tmp_path):
    assert gates.main(["--quick", "--output", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "gates.json").read_text())["results"]["gates"]["runs"] == 1


def test_a_fine_tuned_model_keeps_its_accuracy_in_the_file():
    trained, shipped = fine_tune.main()
    assert trained > 0.9 and abs(shipped - trained) < 0.01


def test_training_a_block_lowers_its_error_in_the_model():
    before, after = reconstruct_block.main()
    assert after < 0.8 * before
