"""A file holds for every size that it accepts."""

import onnx
import pytest
import torch
import transformers
from torch import nn

import subgraph_extract as se

from .helpers import RUNTIMES, Net, close, images, llama, output, served

both_runtimes = pytest.mark.parametrize("runtime", RUNTIMES)
WIDTH = {"input_names": ["x"], "dynamic_axes": {"x": {3: "width"}}}
TESTS = {
    "greater": lambda x: x.shape[-1] > 16,
    "odd": lambda x: x.shape[-1] % 2 == 1,
    "equal": lambda x: x.size(3) == 33,
    "area": lambda x: x[0].numel() >= 500,
    "ratio": lambda x: x.shape[3] / x.shape[2] > 2.5,
}


def doubled_if(test, layer=None):
    return Net(lambda m, x: m.a(x) * (2 if test(x) else 1), a=layer or nn.Conv2d(3, 4, 1))


@both_runtimes
@pytest.mark.parametrize("name", TESTS)
def test_a_file_fails_on_a_size_of_the_other_branch(name, runtime, path):
    se.export_onnx(model := doubled_if(TESTS[name]), images(), path, **WIDTH)
    file = served(path, runtime)
    close(file(same := torch.randn(3, 3, 8, 12)), output(model, same))
    with pytest.raises(Exception, match="needs"):
        file(torch.randn(3, 3, 8, 33))


@both_runtimes
def test_the_batch_is_checked_by_default(runtime, path):
    se.export_onnx(model := doubled_if(lambda x: x.size(-4) > 4), images(), path)
    close(served(path, runtime)(x := images(4)), output(model, x))
    with pytest.raises(Exception, match=r"needs size\(-?\d\) <= 4"):
        served(path, runtime)(images(5))


def test_code_around_a_block_keeps_its_batch_and_refuses_other_axes(path):
    block = se.extract_layers(nn.Sequential(nn.Conv2d(3, 4, 1)), images())["0"]
    with pytest.warns(UserWarning, match="only holds for a batch of 2"):
        se.export_onnx(doubled_if(lambda x: x.size(0) > 4, block), images(), path)
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2
    with pytest.raises(se.ExtractionError, match="compares sizes"):
        se.export_onnx(doubled_if(TESTS["greater"], block), images(), path, **WIDTH)
    se.export_onnx(model := doubled_if(lambda x: x.shape[1] == 3, block), images(), path, **WIDTH)
    close(served(path, "onnxruntime")(x := images(5)[..., :3]), output(model, x))


def test_an_axis_that_the_code_fixes_is_named(path):
    model = Net(lambda m, x: m.a(x) + torch.ones(8), a=nn.Conv2d(3, 4, 1))
    with pytest.raises(se.ExtractionError, match="axis 3 of input 0 must be 8"):
        se.export_onnx(model, images(), path, **WIDTH)


def test_an_example_of_one_sample_leaves_the_batch_free(path):
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    se.export_onnx(model := transformers.GPT2Model(config).eval(), torch.randint(50, (1, 8)), path)
    close(served(path, "onnxruntime")(x := torch.randint(50, (3, 8))), output(model, x))


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    return transformers.BertModel(config).eval()


def padded(count, length):
    mask = torch.arange(length) <= torch.arange(count)[:, None] * 2
    return {"input_ids": torch.randint(50, (count, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize("make", [bert, lambda: llama(1)], ids=["bert", "llama"])
@pytest.mark.parametrize("is_padded", [True, False])
def test_a_transformer_takes_every_length_and_mask(make, is_padded, path):
    model, example = make(), padded(2, 6)
    example["attention_mask"] |= not is_padded
    axes = {name: {1: "length"} for name in example}
    se.export_onnx(model, example, path, input_names=list(example), dynamic_axes=axes)
    for runtime in RUNTIMES:
        file = served(path, runtime)
        for batch in (padded(1, 1), padded(3, 1), padded(1, 9), padded(5, 7)):
            close(file(**batch), output(model, batch), 1e-3)
