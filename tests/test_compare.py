import json
import math

import pytest
import torch
from torch import nn

import subgraph_extract as se

from .helpers import LAYERS, Net, Small, images, nncf_quantized, pt2e, unchanged


def sqnr(actual, expected):
    return 10 * math.log10(expected.square().sum() / (actual - expected).square().sum())


def test_the_figures_are_those_of_the_sources():
    model, data = Small(2), [images(3), images(2)]
    quantized = nncf_quantized(model, data, 4)
    with unchanged(model, quantized):
        report = se.compare(model, quantized, iter(data))
    whole = [torch.cat(data)]
    exact, noisy = next(se.capture(model, whole)), next(se.capture(quantized, whole))
    blocks = [se.extract_layers(m, data[0], batchnorm="folded") for m in (model, quantized)]
    assert [row["name"] for row in report] == LAYERS
    for name, (x, y) in exact.items():
        error = (noisy[name][1] - y).transpose(0, 1).flatten(1)
        assert report[name]["weight_sqnr"] == pytest.approx(
            sqnr(blocks[1][name].weight, blocks[0][name].weight), 1e-3
        )
        assert report[name]["isolated_sqnr"] == pytest.approx(sqnr(blocks[1][name](x), y), 1e-3)
        assert report[name]["accumulated_sqnr"] == pytest.approx(sqnr(noisy[name][1], y), 1e-3)
        assert report[name]["mean_shift"] == pytest.approx(
            float(error.mean(1).square().mean().sqrt()), 1e-2
        )
    worst = min(report, key=lambda row: row["isolated_sqnr"])
    assert report.sorted("isolated_sqnr").rows[0] == worst


def test_it_pairs_layers_whose_batch_norm_is_folded_in_one_model():
    model, x = Small(), images()
    for exact, quantized in [
        (model, pt2e(model, x)),
        (se.fold_batchnorm(model, x), nncf_quantized(model, [x])),
    ]:
        report = se.compare(exact, quantized, [x])
        assert min(row[key] for row in report for key in ("weight_sqnr", "accumulated_sqnr")) > 25


def test_json_and_a_page_in_which_names_stay_text(tmp_path):
    name = "<script>alert(1)</script>"
    model = Net(lambda m, x: getattr(m, name)(x), **{name: nn.Linear(8, 2)})
    report = se.compare(model, model, [images()])
    assert json.loads(report.to_json())["layers"][0]["isolated_sqnr"] is None  # Infinite.
    report.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<svg" in page and "&lt;script&gt;" in page
    assert "<script" not in page and "http" not in page
