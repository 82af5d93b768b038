"""From NNCF's model to a proved file, whose outputs come from running it. See `--all-families`."""

import copy
import functools

import nncf
import numpy as np
import pytest
import torch
from torch import nn

import subgraph_extract as se

from .families import FAMILIES
from .helpers import RUNTIMES, output, served, sqnr

ALWAYS = ("lcnet", "bert")


@torch.no_grad()
def lively(model, batch):
    """As if trained: norms know the data, and no gain of about zero turns a branch off."""
    for name, gain in model.named_parameters():
        if "bias" not in name and gain.abs().max() < 1e-3:
            gain.fill_(0.3) if gain.dim() == 1 else gain.normal_(std=0.05)
    model.eval()
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.train().momentum = 1
            norm.weight.uniform_(0.3, 0.6)
            norm.bias.uniform_(0.3, 0.7)
    model(**batch)
    return model.eval()


@functools.lru_cache(1)
def quantized(family):
    torch.manual_seed(0)
    build, batch = FAMILIES[family]
    model, data, unseen = lively(build(), batch(16)), [batch(4) for _ in range(4)], batch(9)
    has_attention = any("attn" in name or "ttention" in name for name, _ in model.named_modules())
    source = nncf.quantize(
        copy.deepcopy(model),
        nncf.Dataset(data),
        subset_size=len(data),
        model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
    )
    return model, source, data, unseen


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_goes_the_whole_way(family, runtime, request, path):
    if family not in ALWAYS and not request.config.option.all_families:
        pytest.skip("make test-families runs it")
    model, source, data, unseen = quantized(family)
    placed = se.retarget(model, source, data, runtime=runtime, timed=False, progress=False)
    se.save(placed, checkpoint := path.with_suffix(".safetensors"))
    assert torch.equal(output(se.load(model, checkpoint), unseen), output(placed, unseen))

    se.export_onnx(placed, data[0], path, runtime=runtime)
    before, after, in_file = (
        sqnr(candidate, model, [unseen]) for candidate in (source, placed, served(path, runtime))
    )
    assert after > min(np.nan_to_num(before, nan=20), 30) - 10  # NNCF's model may divide by zero.
    assert in_file > min(after, 35) - 3
    proof = se.verify_onnx(placed, data[1], path, runtime=runtime)
    assert proof.ok, proof.summary["cause"]
    assert not str(proof.summary["integer_layers"]).startswith("0")


@pytest.mark.parametrize("family", ["mobilenetv3", "convnext", "shufflenet", "bert", "llama"])
def test_a_file_for_no_runtime_is_right_in_both(family, request, path):
    if family != "mobilenetv3" and not request.config.option.all_families:
        pytest.skip("make test-families runs it")
    model, source, data, unseen = quantized(family)
    se.export_onnx(source, data[0], path)
    for runtime in RUNTIMES:
        in_file, in_torch = (sqnr(x, model, [unseen]) for x in (served(path, runtime), source))
        assert in_file > min(in_torch, 35) - 3, runtime
