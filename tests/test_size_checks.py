"""A file holds for every size that it accepts."""

import math

import onnx
import pytest
import torch
import transformers
from torch import nn

import subgraph_extract as se
from subgraph_extract.deploy.runtimes.openvino import _core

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


def check_fails(file, x, runtime, words):
    """Also when it is tried again."""
    for _ in range(2):
        if runtime == "openvino":
            assert len(y := file(x)) == len(x) and y.isnan().all()
        else:
            with pytest.raises(Exception, match=words):
                file(x)


def doubled_if(test, layer=None):
    return Net(lambda m, x: m.a(x) * (2 if test(x) else 1), a=layer or nn.Conv2d(3, 4, 1))


@both_runtimes
@pytest.mark.parametrize("name", TESTS)
def test_a_file_fails_on_a_size_of_the_other_branch(name, runtime, path):
    se.export_onnx(model := doubled_if(TESTS[name]), images(), path, **WIDTH)
    file = served(path, runtime)
    close(file(same := torch.randn(3, 3, 8, 12)), output(model, same))
    check_fails(file, torch.randn(3, 3, 8, 33), runtime, "needs")


@both_runtimes
def test_the_batch_is_checked_by_default(runtime, path):
    se.export_onnx(model := doubled_if(lambda x: x.size(-4) > 4), images(), path)
    close(served(path, runtime)(x := images(4)), output(model, x))
    check_fails(served(path, runtime), images(5), runtime, r"needs size\(-?\d\) <= 4")


def test_openvino_marks_every_output_and_never_gives_an_earlier_one(path):
    """On one thread it swallows errors."""

    def forward(m, x):
        y = m.a(x) * (2 if x.size(0) > 4 else 1)
        return y, y.half(), y.argmax(1), y > 0

    se.export_onnx(model := Net(forward, a=nn.Conv2d(3, 4, 1)), images(), path)
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    run = _core().compile_model(path, "CPU", options)
    for _ in range(2):
        close(torch.tensor(run((x := images(3)).numpy())[0]), output(model, x))
        floats, halves, labels, truths = map(torch.tensor, run(images(5).numpy()).to_tuple())
        assert len(floats) == 5 and floats.isnan().all() and halves.isnan().all()
        assert (labels < 0).all() and truths.all()
    with pytest.raises(Exception, match="needs"):
        served(path, "onnxruntime")(images(5))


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


SPLITS = {
    "method": lambda x: x.split(5, 3),
    "keywords": lambda x: torch.split(x, split_size_or_sections=5, dim=-1),
    "chunk": lambda x: x.chunk(3, dim=3),
    "computed": lambda x: x.split(x.size(2) - 3, 3),
}


def in_parts(split):
    return Net(lambda m, x: torch.cat([*map(m.a, split(x))], 3).mean(3), a=nn.Conv2d(3, 4, 1))


@both_runtimes
@pytest.mark.parametrize("name", SPLITS)
def test_a_file_fails_on_a_size_that_splits_into_other_parts(name, runtime, path):
    se.export_onnx(model := in_parts(SPLITS[name]), images(size=8), path, **WIDTH)
    file = served(path, runtime)
    close(file(same := torch.randn(3, 3, 8, 10)), output(model, same))
    check_fails(file, torch.randn(3, 3, 8, 4 if name == "chunk" else 33), runtime, "needs len")


def in_small_batches():
    return Net(lambda m, x: torch.cat([*map(m.a, x.split(16))]), a=nn.Conv2d(3, 4, 1))


def test_a_file_drops_no_samples_past_the_first_part(path):
    se.export_onnx(model := in_small_batches(), images(8), path)
    close(served(path, "onnxruntime")(x := images(16)), output(model, x))
    with pytest.raises(Exception, match="needs len"):
        served(path, "onnxruntime")(images(17))


def test_a_file_that_drops_samples_is_not_proved(path):
    model = Net(lambda m, x: m.a(x), a=nn.Conv2d(3, 4, 1))
    se.export_onnx(Net(lambda m, x: m.a(x[:16]), a=model.a), x := images(8), path)
    assert "on a larger batch" in se.verify_onnx(model, x, path).summary["cause"]


def overwritten(x):
    (y := x.clone())[..., :12] = 0
    return y


SLICES = {
    "head": lambda x: x[:, :, :, :12],
    "tail": lambda x: x[..., -12:],
    "stepped": lambda x: x[None, :, [0, 2, 1], :, 1:12:2][0],
    "batch": lambda x: x[:4, ..., :12],
    "counted": lambda x: (y := x[..., :12]) / y.size(3),
    "operator": lambda x: torch.ops.aten.slice.Tensor(x, 3, 0, 12),
    "written": overwritten,
    "rest": lambda x: torch.cat([x, x[..., 12:], x[..., :-12]], 3),
    "computed": lambda x: x[..., -x.size(2) - 4 :],
    "thirds": lambda x: x.tensor_split(3, 3)[1],
}


@pytest.mark.parametrize("width", [8, 16])
@pytest.mark.parametrize("name", SLICES)
def test_a_slice_holds_on_both_sides_of_its_length(name, width, path):
    model = Net(lambda m, x: m.a(SLICES[name](x)).sum(3), a=nn.Conv2d(3, 4, 1))
    se.export_onnx(model, torch.randn(2, 3, 8, width), path, **WIDTH)
    for runtime in RUNTIMES:
        for x in (torch.randn(1, 3, 8, 5), torch.randn(6, 3, 8, 33)):
            close(served(path, runtime)(x), output(model, x))


def test_code_around_a_block_keeps_its_slices_and_fixes_what_it_splits(path):
    block = se.extract_layers(nn.Sequential(nn.Conv2d(3, 4, 1)), images())["0"]
    model = Net(lambda m, x: m.a(x[..., :12]).chunk(2, 1)[0].sum(3), a=block)
    se.export_onnx(model, images(), path, **WIDTH)
    close(served(path, "onnxruntime")(x := torch.randn(5, 3, 8, 33)), output(model, x))
    model = Net(lambda m, x: torch.cat([*map(m.a, x.split(12, 3))], 3), a=block)
    with pytest.raises(se.ExtractionError, match=r"fixes a size .*\[3\].* \(8\)"):
        se.export_onnx(model, images(), path, **WIDTH)


LENGTHS = {
    "ceiling": lambda n: -(-n // 4),
    "negative": lambda n: -n // 2,
    "negative divisor": lambda n: n // -3,
    "either sign": lambda n: (12 - n) // 5 + 6,
    "a bound that turns negative": lambda n: 16 - n,
    "a bound that turns positive": lambda n: (n - 16) // 2,
    "floats": lambda n: math.floor(n // 2.5),
}


@both_runtimes
@pytest.mark.parametrize("name", LENGTHS)
def test_arithmetic_on_sizes_is_pythons(name, runtime, path):
    def forward(m, x):
        return m.a(x)[..., : LENGTHS[name](x.size(3))].sum(3)

    se.export_onnx(model := Net(forward, a=nn.Conv2d(3, 4, 1)), images(2, 12), path, **WIDTH)
    file = served(path, runtime)
    for x in (torch.randn(2, 3, 12, width) for width in (9, 11, 12, 13, 21)):
        close(file(x), output(model, x))


def test_a_size_that_becomes_a_number_fixes_no_other(path):
    def forward(m, x):
        y = m.a(x)
        return m.b((y @ y.mT / math.sqrt(y.size(-1))).softmax(-1) @ y)

    model = Net(forward, a=nn.Linear(8, 16), b=nn.Linear(16, 4))
    data = [torch.randn(8, length, 8) for length in (5, 6, 7, 8)]
    result = se.quantize(model, data, runtime="onnxruntime", progress=False)
    close(output(result, x := torch.randn(3, 11, 8)), output(model, x), 0.1)
    se.export_onnx(result, data[0], path, input_names=["x"], dynamic_axes={"x": [1]})
    close(served(path, "onnxruntime")(x), output(result, x), 0.02)


@both_runtimes
@pytest.mark.parametrize("width", [9, 13, 14, 23])
def test_a_file_holds_only_where_that_number_is_the_same(width, runtime, path):
    model = Net(lambda m, x: m.a(x)[..., : int(x.size(3) * 0.7)], a=nn.Conv2d(3, 4, 1))
    se.export_onnx(model, torch.randn(2, 3, 8, width), path, **WIDTH)
    file = served(path, runtime)
    close(file(x := torch.randn(3, 3, 8, width)), output(model, x))
    check_fails(file, torch.randn(3, 3, 8, width + 1), runtime, "needs")


def squeezed():
    parts = {"a": nn.Conv2d(3, 8, 1), "b": nn.Linear(8, 4)}
    return Net(lambda m, x: m.b(m.a(x).relu().mean((2, 3), True).squeeze()), **parts)


@both_runtimes
def test_a_bare_squeeze_leaves_a_dynamic_batch(runtime, path):
    se.export_onnx(model := squeezed(), images(), path, runtime=runtime)
    for x in (images(1), images(5)):
        close(served(path, runtime)(x), output(model, x).view(-1, 4))


def test_a_batch_that_is_squeezed_away_stays_fixed(path):
    with pytest.warns(UserWarning, match="only holds for a batch of 1"):
        se.export_onnx(model := squeezed(), x := images(1), path)
    close(served(path, "onnxruntime")(x), output(model, x))


@both_runtimes
def test_a_recurrent_state_has_its_batch_second(runtime, path):
    model = nn.GRU(4, 6, 2, batch_first=True).eval()
    se.export_onnx(model, (torch.randn(3, 5, 4), torch.randn(2, 3, 6)), path)
    inputs = torch.randn(7, 5, 4), torch.randn(2, 7, 6)
    close(served(path, runtime)(*inputs), model(*inputs)[0])
