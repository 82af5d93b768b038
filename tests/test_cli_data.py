"""The command line prepares data as the model will be served."""

import struct

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

from subgraph_extract.cli import hugging_face
from subgraph_extract.cli.images import ImageFolder
from subgraph_extract.cli.quantize import explaining_missing_nvcc
from subgraph_extract.cli.text import Lines
from subgraph_extract.errors import ExtractionError

from .helpers import close, output, served, sqnr
from .test_cli import SMALL

WORDS = [f"w{number}" for number in range(40)]
SHIP = "--quantize int8 --runtime onnxruntime --output-sqnr 5 --output m.onnx"


def sentences(count, seed=0):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(WORDS, generator.integers(1, 12))) for _ in range(count)]


@pytest.fixture
def bert(tmp_path):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer({token: n for n, token in enumerate(tokens)})
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokens), num_hidden_layers=1, **sizes)
    for part in (transformers.BertModel(config), tokenizer):
        part.save_pretrained(tmp_path / "bert")
    return hugging_face.load(str(tmp_path / "bert")).eval(), tokenizer


def test_an_encoders_file_takes_padded_pairs_of_any_length(bert, run, tmp_path):
    model, tokenizer = bert
    (tmp_path / "text.txt").write_text("\n".join(sentences(32)))
    run(f"ship hf:bert --data text.txt {SHIP}")
    names = [port.name for port in onnxruntime.InferenceSession("m.onnx").get_inputs()]
    assert names == ["input_ids", "attention_mask", "token_type_ids"]
    for texts in ([["w1"]], [sentences(5, 1)], [sentences(3, 2), sentences(3, 3)]):
        encoded = tokenizer(*texts, padding=True, return_tensors="pt")
        batch = {name: encoded[name] for name in names}
        assert sqnr(served("m.onnx", "onnxruntime"), model, [batch]) > 15


@pytest.mark.parametrize("text", ["w1 w2\nw3\tw4", "\ufeffw1 w2\r\n\r\n w3\tw4 \r\n"])
def test_a_line_is_a_sample_and_a_tab_parts_a_pair(text, bert, tmp_path):
    model, tokenizer = bert
    (file := tmp_path / "text.txt").write_bytes(text.encode())
    lines = Lines(model, file, None)
    batch = lines.collate([lines[n] for n in range(len(lines))])
    expected = tokenizer(["w1 w2", ("w3", "w4")], padding=True, return_tensors="pt")
    assert {k: x.tolist() for k, x in batch.items()} == {k: x.tolist() for k, x in expected.items()}


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 4)

    def forward(self, x, mask=None):
        return self.layer(x if mask is None else x * mask)


def test_no_input_of_a_data_file_is_dropped(run):
    inputs = {"x": torch.randn(8, 4), "mask": torch.rand(8, 4).round()}
    torch.save(inputs | {"labels": torch.arange(8)}, "data.pt")
    run(f"export {__name__}:Masked --data data.pt --output m.onnx")
    close(served("m.onnx", "onnxruntime")(**inputs), output(Masked(), inputs))
    torch.save({"x": inputs["x"], "masks": inputs["mask"]}, "data.pt")
    assert "'masks'" in run(f"list {__name__}:Masked --data data.pt", 2)


def test_images_go_through_the_models_own_processor(run, tmp_path, monkeypatch):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 40}, crop_size=32)
    for part in (transformers.ResNetModel(config), processor):
        part.save_pretrained("net")
    (tmp_path / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8)
    (image := Image.fromarray(pixels)).save("photos/a.png")
    seen, prepare = [], hugging_face.as_inputs
    monkeypatch.setattr(hugging_face, "as_inputs", lambda m, x: seen.append(x) or prepare(m, x))
    run("list hf:net --data photos")
    assert torch.equal(seen[-1]["pixel_values"], processor(image, return_tensors="pt").pixel_values)


def test_a_twelve_bit_tiff_is_white_at_4095(tmp_path):
    pixels = b"\xff\xff\xff" * 8
    tags = {256: 4, 257: 4, 258: 12, 259: 1, 262: 1, 273: 8, 278: 4, 279: len(pixels)}
    table = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    parts = b"II*\0", struct.pack("<I", 8 + len(pixels)), pixels, struct.pack("<H", len(tags))
    (tmp_path / "a.tif").write_bytes(b"".join(parts) + table + bytes(4))
    assert ImageFolder(tmp_path, (3, 4, 4), mean=[0] * 3, std=[1] * 3)[0].eq(1).all()


def test_random_weights_are_written_only_if_asked_for(run):
    line = "export timm:test_resnet --input-shape 1x3x32x32 --output m.onnx"
    assert "--pretrained" in run(line, 2)
    assert run(f"{line} --random-weights")["ok"]


def test_no_file_gets_its_ranges_from_noise(run):
    assert "--data" in run(f"export {SMALL} --quantize int8 --output m.onnx", 2)


def test_export_says_what_quantizing_cost(run):
    torch.save(torch.randn(8, 3, 8, 8), "data.pt")
    report = run(f"export {SMALL} --quantize w4a8 --data data.pt --output m.onnx")
    assert report["output_sqnr_vs_float"] < report["output_sqnr"]
    assert "fitted" in report["measured_on"]


def test_an_onnx_file_is_no_model(run):
    assert "PyTorch" in run("list theirs.onnx", 2)


class Cached(nn.Module):
    """It hashes its input's shape, so a recording holds for one batch size."""

    def __init__(self):
        super().__init__()
        self.layer, self.zeros = nn.Linear(64, 64), {}

    def forward(self, x):
        shape = tuple(map(int, x.shape))
        return self.layer(x + self.zeros.setdefault(shape, torch.zeros(shape)))


@pytest.mark.filterwarnings("ignore:The module only holds")
def test_a_model_that_fixes_its_batch_is_shipped(run):
    torch.save(torch.rand(33, 64), "data.pt")
    assert run(f"ship {__name__}:Cached --data data.pt {SHIP}")["ok"]


def test_a_missing_nvcc_is_named():
    from nncf import InstallationError

    with pytest.raises(ExtractionError, match="need nvcc"), explaining_missing_nvcc():
        raise ExtractionError("The model raised.") from InstallationError("nvcc was not found")
