"""Matrix products, attention, and the blocks of language, speech and vision models."""

import json

import pytest
import torch
import torchvision
import transformers
from torch import nn

import subgraph_extract as se
from subgraph_extract.cli import main

from .helpers import Net, close, compressed, llama, nncf_quantized, output, sentences, whole

PRODUCTS = {
    "addmm": lambda m, x: torch.addmm(m.b, x[0], m.w),
    "right": lambda m, x: x @ m.w + m.b,
    "right, transposed": lambda m, x: torch.matmul(x, m.w.T),
    "left": lambda m, x: m.w @ x,
    "left, of a vector": lambda m, x: m.w.matmul(x[0, 0]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_constant_matrix_is_a_layer(name):
    parts = {"w": nn.Parameter(torch.randn(6, 6)), "b": nn.Parameter(torch.randn(6))}
    model, x = (
        Net(lambda m, x: m.inner(x), inner=Net(PRODUCTS[name], **parts)),
        torch.randn(2, 6, 6),
    )
    for source in (model, torch.export.export(model, (x,))):
        blocks = se.extract_layers(source, x)
        assert list(blocks) == ["inner"] and se.verify(model, x, blocks=blocks)
    blocks["inner"].weight.mul_(torch.rand_like(blocks["inner"].weight))
    se.write_back(model, blocks, example_inputs=x)
    assert se.verify(model, x, blocks=blocks)


def test_a_fixed_matrix_does_not_rename_a_layer():
    def forward(m, x):
        return nn.functional.linear(x @ torch.eye(4), m.w)

    model = nn.Sequential(Net(forward, w=nn.Parameter(torch.randn(3, 4))))
    blocks = se.extract_layers(model, torch.randn(2, 4))
    assert list(blocks) == ["0@1", "0"] and blocks["0"].weight.shape == (3, 4)


def test_attention_has_the_same_layers_before_and_after_quantizing():
    model, x = (
        torchvision.models.VisionTransformer(16, 8, 1, 2, 16, 32).eval(),
        torch.randn(2, 3, 16, 16),
    )
    nn.init.normal_(model.heads.head.weight)
    graphs = [se.trace(m, x) for m in (model, nncf_quantized(model, [x]))]
    names = [[layer.name for layer in graph.layers] for graph in graphs]
    assert names[0] == names[1] and len(names[0]) == 6 and not graphs[0].skipped
    close(whole(graphs[0], None)(other := torch.randn(3, 3, 16, 16)), model(other))


def test_the_parts_of_cross_attentions_weight_are_edited_apart():
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    model, x = Net(lambda m, x: m.a(x[:, :2], x, x)[0], a=attention), torch.randn(2, 5, 8)
    blocks = se.extract_layers(model, x)
    for names in (["a"], ["a", "a@1"]):
        for name in names:
            blocks[name].weight.mul_(2)
        se.write_back(model, {name: blocks[name] for name in names})
        assert len(blocks) == 3 and se.verify(model, x, blocks=blocks)


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    return transformers.GPT2LMHeadModel(config), sentences(), 5


def whisper():
    sizes = {"d_model": 16, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "vocab_size": 50}
    counts = {
        f"{part}_{key}": 1
        for part in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    }
    ids = dict.fromkeys(
        ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0
    )
    config = transformers.WhisperConfig(
        num_mel_bins=4, max_source_positions=6, **sizes, **counts, **ids
    )
    inputs = {
        "input_features": torch.randn(2, 4, 12),
        "decoder_input_ids": sentences()["input_ids"],
    }
    return transformers.WhisperForConditionalGeneration(config), inputs | {"use_cache": False}, 19


def dinov2():
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28
    )
    return transformers.Dinov2Model(config), {"pixel_values": torch.randn(2, 3, 28, 28)}, 7


@pytest.mark.parametrize("make", [gpt2, whisper, dinov2, lambda: (llama(1), sentences(), 8)])
def test_no_weight_is_skipped(make):
    model, inputs, count = make()
    tensors = {key: x for key, x in inputs.items() if isinstance(x, torch.Tensor)}
    for source in (model.eval(), compressed(model, [inputs], "INT8_ASYM")):
        report = se.verify(source, inputs)
        assert report.ok and len(report) == count and not report.skipped
        close(output(whole(source, inputs), tensors), output(source, inputs))


def test_a_quantized_embedding_is_a_quantizer():
    quantized = compressed(llama(1), [sentences()], "INT4_ASYM", group_size=16)
    quantizers = se.trace(quantized, sentences()).quantizers
    embedding = quantizers["model.embed_tokens.weight"]
    assert (embedding.role, embedding.grid.bits, embedding.layers) == ("weight", 8, [])
    assert len(quantizers) == 9 and quantizers["lm_head.weight"].layers == ["lm_head"]


@pytest.mark.parametrize("number", [0, 1])
def test_a_decoder_block_runs_at_another_batch_and_length(number):
    model, path, seen = llama(), f"model.layers.{number}", {}
    model.get_submodule(path).register_forward_hook(
        lambda _, args, kwargs, y: seen.update(kwargs, x=args[0], y=y), with_kwargs=True
    )
    region = se.extract_model(model, [path], [path], example_inputs=sentences())
    assert region.input_names[0] == "hidden_states" and region.output_names == ["output"]
    model(**sentences())
    close(region(seen["x"]), seen["y"])
    model(**(longer := sentences(3, 9)))
    close(region(seen["x"], position_embeddings=seen["position_embeddings"]), seen["y"])
    inputs, result = next(se.capture(model, [longer], [path]))[path]
    close(region(**dict(zip(region.input_names, inputs, strict=True))), result)
    assert se.verify(model, longer, blocks={path: region})
    region.get_parameter(f"{path}.mlp.up_proj.weight").mul_(2)
    assert not se.verify(model, longer, blocks={path: region})


def test_the_callers_cache_does_not_grow():
    model, ids = llama(1, use_cache=True), sentences()["input_ids"]
    with torch.no_grad():
        batch = {"input_ids": ids[:, :2], "past_key_values": model(ids).past_key_values}
    [seen] = se.capture(model, [batch], ["lm_head"])
    assert batch["past_key_values"].get_seq_length() == 6
    close(seen["lm_head"][1], output(model, batch))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A tiny language model with a tokenizer, as `save_pretrained` leaves them."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    monkeypatch.chdir(tmp_path)
    words = Tokenizer(models.WordLevel({str(n): n for n in range(50)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("tiny")
    llama(hidden_size=64).save_pretrained("tiny")
    (tmp_path / "text.txt").write_text(" ".join(map(str, torch.randint(50, (600,)).tolist())))
    return ["hf:tiny", "--data", "text.txt", "--input-shape", "2x16"]


def test_the_command_line_writes_a_block_as_one_file(folder, capsys):
    assert (
        main(["extract", *folder, "--region", "model.layers.1", "--output", "out", "--json"]) == 0
    )
    (row,) = json.loads(capsys.readouterr().out)["layers"]
    model = transformers.AutoModelForCausalLM.from_pretrained("tiny", use_cache=False)
    inputs, result = next(se.capture(model, [sentences(2, 16)], [row["name"]]))[row["name"]]
    close(torch.export.load(f"out/{row['file']}").module()(*inputs), result)


def test_the_command_line_calibrates_packed_weights_and_reads_them_again(folder, capsys):
    quantize = ["--quantize", "int4", "--group-size", "32"]
    steps = ["--steps", "scales", "rounding", "--layers", "model.layers.*"]
    assert main(["calibrate", *folder, *quantize, *steps, "--output", "packed.safetensors"]) == 0
    figures = []
    for source in (quantize, ["--quantized", "packed.safetensors"]):
        capsys.readouterr()
        assert main(["compare", *folder, *source, "--json"]) == 0
        figures.append(json.loads(capsys.readouterr().out)["kl"])
    assert figures[1] < 0.8 * figures[0]
