"""What a stored graph may call: all that ordinary models do, and nothing else."""

import copy
import dataclasses
import json
import random
import sys
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import roi_align

import subgraph_extract as se
from subgraph_extract.ir import allowed, codec
from subgraph_extract.support.trees import leaves

from .helpers import Net, Small, close, flat, images, rounded


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def noise(*shapes):
    return lambda: tuple(torch.rand(shape) for shape in shapes)


def classes(*shape):
    return torch.randint(4, shape)


def unpooled(rank):
    return lambda: getattr(F, f"max_pool{rank}d_with_indices")(torch.rand(2, 4, *[6] * rank), 2)


ROWS, PAIR, TRIPLE = noise((2, 4)), noise((2, 4), (2, 4)), noise((2, 4), (2, 4), (2, 4))
SEQUENCE, SEQUENCES, IMAGE = noise((3, 2, 4)), noise((3, 2, 4), (3, 2, 4)), noise((2, 4, 6, 6))
# For each module that needs them: its constructor's arguments, and its inputs.
MODULES = {
    **dict.fromkeys(["Linear", "RNNCell", "GRUCell", "LSTMCell"], ((4, 3), ROWS)),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], ((4, 3), SEQUENCE)),
    **dict.fromkeys(["LayerNorm", "RMSNorm", "LazyLinear"], ((4,), ROWS)),
    **dict.fromkeys(["CosineSimilarity", "PairwiseDistance"], ((), PAIR)),
    **dict.fromkeys(["Embedding", "EmbeddingBag"], ((4, 3), lambda: (classes(2, 3),))),
    **dict.fromkeys(
        ["CrossEntropyLoss", "NLLLoss", "NLLLoss2d", "MultiMarginLoss"],
        ((), lambda: (*ROWS(), classes(2))),
    ),
    **dict.fromkeys(["GaussianNLLLoss", "MarginRankingLoss", "TripletMarginLoss"], ((), TRIPLE)),
    **dict.fromkeys(
        ["PixelShuffle", "PixelUnshuffle", "ChannelShuffle", "Unfold", "LocalResponseNorm"],
        ((2,), IMAGE),
    ),
    "AdaptiveLogSoftmaxWithLoss": ((4, 4, [2], 2), lambda: (*ROWS(), torch.tensor([0, 3]))),
    "Bilinear": ((4, 4, 3), PAIR),
    "CosineEmbeddingLoss": ((), lambda: (*PAIR(), torch.ones(2))),
    "CrossMapLRN2d": ((3,), IMAGE),
    "CTCLoss": ((), lambda: (*SEQUENCE(), classes(2, 1) % 3 + 1, [3, 3], [1, 1])),
    "Fold": ((3, 2), noise((2, 4, 4))),
    "GroupNorm": ((2, 4), IMAGE),
    "LinearCrossEntropyLoss": ((4, 4), lambda: (*ROWS(), classes(2))),
    "MultiheadAttention": ((4, 2), noise(*[(3, 2, 4)] * 3)),
    "MultiLabelMarginLoss": ((), lambda: (*ROWS(), classes(2, 4))),
    "Sequential": ((nn.ReLU(),), ROWS),
    "SyncBatchNorm": ((4,), IMAGE),
    "Threshold": ((0.5, 2), ROWS),
    "Transformer": ((4, 2, 1, 1, 8), SEQUENCES),
    "TransformerDecoder": ((nn.TransformerDecoderLayer(4, 2, 8), 1), SEQUENCES),
    "TransformerDecoderLayer": ((4, 2, 8), SEQUENCES),
    "TransformerEncoder": ((nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1), SEQUENCE),
    "TransformerEncoderLayer": ((4, 2, 8), SEQUENCE),
    "TripletMarginWithDistanceLoss": ((), TRIPLE),
    "Unflatten": ((1, (2, 2)), ROWS),
    "Upsample": ((None, 2, "bicubic"), IMAGE),
    **dict.fromkeys(["UpsamplingBilinear2d", "UpsamplingNearest2d"], ((9,), IMAGE)),
    "DataParallel": ((nn.ReLU(),), ROWS),
    **{f"MaxUnpool{rank}d": ((2,), unpooled(rank)) for rank in (1, 2, 3)},
}
# The same for those that come in 1d, 2d and 3d, by a part of the name.
FAMILIES = {
    "LazyConv": (3, 2),
    "Lazy": (),
    "Conv": (4, 3, 2),
    "Norm": (4,),
    "Fractional": (2, 3),
    "LPPool": (2, 2),
    "Pool": (2,),
    "ConstantPad": (1, 0.5),
    "Pad": (1,),
    "": (),
}
NO_FORWARD = {"Module", "Container", "RNNBase", "RNNCellBase", "ModuleList", "ModuleDict"}
NO_FORWARD |= {"ParameterList", "ParameterDict"}
NAMES = [
    x for x, kind in vars(nn).items() if isinstance(kind, type) and issubclass(kind, nn.Module)
]


def built(name):
    if name in MODULES:
        arguments, inputs = MODULES[name]
    elif name[-2:] in ("1d", "2d", "3d"):
        arguments = next(FAMILIES[part] for part in FAMILIES if part in name)
        inputs = noise((2, 4, *[6] * int(name[-2])))
    else:
        arguments, inputs = (), PAIR if name.endswith("Loss") else ROWS
    return getattr(nn, name)(*arguments).eval(), inputs


@torch.no_grad()
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", sorted(set(NAMES) - NO_FORWARD))
def test_every_module_of_torch_is_stored_and_loaded(name, file):
    module, inputs = built(name)
    module(*inputs())  # A lazy one gets its weights.
    se.save(module, file, example_inputs=inputs())
    loaded, fresh = se.load(module, file, example_inputs=inputs()), inputs()
    results = []
    for model in (loaded, module):
        torch.manual_seed(0)  # Fractional pooling draws.
        results.append(flat(model(*fresh)))
    close(*results)


IDIOMS = {
    "attributes": lambda x: x.T.mT + x.data + x.H.mH,
    "named results": lambda x: x.max(1).values + x.topk(2).indices[:, 0] + x.sort()[0][:, 1],
    "shapes": lambda x: x.unflatten(1, (2, 2)).flatten(1).view(x.shape[0], -1)[..., None],
    "casts": lambda x: x.double().half().type(torch.float32).cpu() + (x > 0).long(),
    "operators": lambda x: (1 - x) ** 2 / 3 + 2 / (x + 1) + (~(x > 0.5) | (x < 0.1)) - x // 0.3,
    "writes": lambda x: x.clone().add_(1).index_fill_(1, torch.tensor([0]), 2).relu_(),
    "new tensors": lambda x: x.new(4).zero_() + x.new_tensor(2) * torch.as_tensor(3) + x,
    "complex": lambda x: (torch.fft.rfft(x) * 1j).real + torch.linalg.norm(x),
    "sizes": lambda x: x * x.shape[1] ** -0.5 + torch.arange(x.size(1), device=x.device),
    "einsum": lambda x: torch.einsum("ab,cb->ac", x, torch.special.erf(x)),
    "facts": lambda x: x.to(x.device, x.dtype) * x.nelement() * x.element_size() * x.ndim / len(x),
    "indexing": lambda x: F.logsigmoid(x)[x.argsort(0)[:, 0], ::2],
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True),
    "torchvision": lambda x: roi_align(x[None, None], [torch.tensor([[0.0, 0, 2, 1]])], 2),
    "aten": lambda x: torch.ops.aten.add(x, torch.ops.aten.mul.Tensor(x, x)),
}


@pytest.mark.parametrize("idiom", IDIOMS)
def test_what_models_commonly_write(idiom, file):
    model = Net(lambda m, x: IDIOMS[idiom](m.spec(x)), spec=nn.Linear(4, 4))
    se.save(model, file, example_inputs=ROWS())
    close(se.load(model, file)(x := torch.rand(2, 4)), model(x))


def test_a_loaded_graph_can_be_a_part_of_another_model(file):
    model = Net(lambda m, x: IDIOMS["sizes"](m.linear(x)), linear=nn.Linear(4, 4))
    se.save(model, file, example_inputs=ROWS())
    se.save(outer := nn.Sequential(se.load(model, file), nn.Tanh()), file, example_inputs=ROWS())
    close(se.load(outer, file)(x := torch.rand(2, 4)), model(x).tanh())


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


def within(low, high):
    def forward(m, x):
        if x.min() < low or x.max() > high:
            raise ValueError("out of range")
        return m.linear(x)

    return Net(forward, linear=nn.Linear(4, 4))


def test_a_model_that_wants_pixels_from_0_to_1_needs_no_example(file):
    se.trace(model := within(0, 1), x := torch.rand(2, 4))
    se.save(model, file)
    close(se.load(model, file)(x), model(x))


@pytest.mark.parametrize(
    ("model", "form"),
    [
        (within(5, 6), lambda x: x + 5),
        (Net(lambda m, batch: m.linear(batch.x), linear=nn.Linear(4, 4)), Batch),
    ],
    ids=["a check", "a dataclass"],
)
def test_inputs_that_cannot_be_made_up_are_asked_for(model, form, file):
    example, other = (form(torch.rand(2, 4)) for _ in range(2))
    se.save(model, file, example_inputs=example)
    with pytest.raises(se.ExtractionError, match="pass example_inputs"):
        se.load(model, file)
    close(se.load(model, file, example_inputs=example)(other), model(other))


FORBIDDEN = """
    Tensor.numpy Tensor.apply_ Tensor.backward Tensor.data_ptr Tensor.__class__ Tensor.__reduce__
    Tensor.__getattribute__ Tensor.__setattr__ Tensor.share_memory_ Tensor._make_subclass
    Tensor.register_hook Tensor.untyped_storage torch.save torch.load torch.from_file torch.autocast
    torch.manual_seed torch.seed torch.set_grad_enabled torch.compile torch.hub torch.nn.Linear
    VariableFunctions._from_blob VariableFunctions._print F.torch F.handle_torch_function
    ops.aten.save ops.aten.from_file ops.aten.from_file.out ops.aten.seed ops.aten.warn
    ops.aten._backward ops.aten.set_.source_Storage ops.aten.add.overloads ops.aten.__class__
    ops.load_library ops.image.write_file operator.attrgetter operator.call eval setattr
    ours.handle_torch_function ours.torch math.__loader__
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", FORBIDDEN)
def test_what_is_no_pure_operator_has_no_name(name):
    with pytest.raises(se.ExtractionError, match="not a pure operator"):
        allowed.function_named(name)


@pytest.fixture
def stored(file, monkeypatch):
    """A model, and the graph and tensors that were saved of it. All runs in the file's folder."""
    monkeypatch.chdir(file.parent)
    se.save(rounded(model := Small()), file, example_inputs=images())
    with safetensors.safe_open(file, "pt") as opened:
        config = json.loads(opened.metadata()["nncf_config"])
    return model, config, {k: x.clone() for k, x in safetensors.torch.load_file(file).items()}


def load_edited(model, config, tensors):
    """As a file of version 3, which has no checksum to give the edit away."""
    notes = {"version": "3", "nncf_config": json.dumps(config)}
    Path("edited").write_bytes(safetensors.torch.save(tensors, notes))
    return se.load(model, "edited")


@pytest.mark.parametrize(
    ("op", "args", "kwargs", "cause"),
    [
        ("Tensor.numpy", [], {}, "not a pure operator"),
        ("getattr", ["numpy"], {}, "a graph may not"),
        ("getattr", ["__class__"], {}, "a graph may not"),
        ("Tensor.new", [], {"cdata": 1}, "no keyword"),
    ],
)
def test_a_call_that_was_added_is_refused(stored, op, args, kwargs, cause):
    model, config, tensors = stored
    nodes, source = config["graph"]["tape"]["nodes"], ["node", 0]
    parts = [["tuple", source, *args], codec.encode_value(kwargs), ["tuple", source], ["tuple"]]
    nodes.append(nodes[-1] | {"name": "added", "op": op, "parts": ["list", *parts]})
    with pytest.raises(se.ExtractionError, match=f"edited cannot be loaded.*{cause}"):
        load_edited(model, config, tensors)


def test_a_config_imports_nothing_but_nncf(stored):
    model, _, tensors = stored
    config = {"compression_state": [{"module_path": "this", "module_cls_name": "s"}]}
    with pytest.raises(se.ExtractionError, match="no part of NNCF"):
        load_edited(model, config, tensors)
    assert "this" not in sys.modules


def places_in(value):
    """Each container of a JSON value, with each of its keys."""
    for key in range(len(value)) if isinstance(value, list) else list(value):
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places_in(value[key])


JUNK = [None, True, -1, 0, 3, 0.5, "", "a.b", "forward", "__class__", [], {}, ["node", -1]]
JUNK += [["torch", "load"], ["torch", "nn"], ["device"], ["slice"], ["dict", 1], ["spec", 1, 1]]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_fuzzed_graph_is_refused_or_holds_only_operators_and_numbers(stored, file):
    model, config, tensors = stored
    draw, outcomes = random.Random(0), Counter()
    for _ in range(300):
        places = list(places_in(edited := copy.deepcopy(config)))
        own = [copy.deepcopy(owner[key]) for owner, key in draw.sample(places, 10)]
        for owner, key in draw.sample(places, draw.randint(1, 2)):
            owner[key] = draw.choice(FORBIDDEN if key == "op" else JUNK + own)
        try:
            loaded = load_edited(model, edited, tensors)
        except se.ExtractionError:
            outcomes["refused"] += 1
            continue
        outcomes["loaded"] += 1
        for node in loaded.recorded(None).nodes:
            assert node.op is None or allowed.name_of(node) not in FORBIDDEN
            assert not any(map(callable, leaves((node.args, node.kwargs, node.value))))
    assert min(outcomes["refused"], outcomes["loaded"]) > 20
    assert {path.name for path in Path().iterdir()} == {file.name, "edited"}
