import nncf
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import subgraph_extract as se

from .cases import ControlFlow
from .helpers import LAYERS, Small, boundary, close, images, unchanged

FORMS = {
    "list": lambda x: list(x.split(2)),
    "generator": lambda x: (batch for batch in x.split(2)),
    "loader": lambda x: DataLoader(TensorDataset(x), 2),
    "nncf": lambda x: nncf.Dataset([(batch, 0) for batch in x.split(2)], lambda item: item[0]),
    "keywords": lambda x: [{"x": batch} for batch in x.split(2)],
}


@pytest.mark.parametrize("form", FORMS)
def test_it_streams_the_true_tensors(form, device):
    model, x = Small().to(device), images(5)
    found = list(se.capture(model, FORMS[form](x)))
    assert [list(batch) for batch in found] == [LAYERS] * 3
    for batch, part in zip(found, x.split(2), strict=True):
        # An in-place ReLU follows this batch norm.
        truth = boundary(model, part.to(device), "res.conv1", "res.bn1")
        assert all(map(torch.equal, batch["res.conv1"], truth))


def test_the_model_is_itself_between_batches():
    model = Small().train()
    with unchanged(model):
        stream = se.capture(model, [torch.ones(2, 3, 8, 8)] * 2, ["up"])
        assert list(next(stream)) == ["up"]


@pytest.mark.parametrize("wrap", [lambda pairs: DataLoader(pairs, 2), lambda pairs: [pairs[:2]]])
def test_labelled_batches_need_a_transform(wrap):
    data = wrap(TensorDataset(images(2), torch.arange(2)))
    with pytest.raises(se.ExtractionError, match=r"transform=lambda batch: batch\[0\]"):
        next(se.capture(Small(), data))
    assert len(next(se.capture(Small(), data, transform=lambda batch: batch[0]))) == 5


def test_each_batch_has_the_layers_of_its_branch():
    x = torch.ones(1, 4, 5, 5)
    found = se.capture(ControlFlow(), [x, -x, x], ["bright.0", "dark.0"])
    assert [list(batch) for batch in found] == [["bright.0"], ["dark.0"], ["bright.0"]]


@pytest.mark.parametrize(
    ("data", "layers", "message"),
    [
        ([], None, "empty"),
        (torch.ones(2, 8), None, r"\[batch\]"),
        ([torch.ones(2, 8)], ["1"], "Did you mean|Known"),
        ([torch.ones(2, 8)], "0", "not a string"),
    ],
)
def test_bad_input(data, layers, message):
    with pytest.raises(se.ExtractionError, match=message):
        list(se.capture(nn.Sequential(nn.Linear(8, 2)), data, layers))


def test_a_nodes_name():
    model, x, name = Small(), images(), "res/relu/0"
    entering, leaving = next(se.capture(model, [x], [name]))[name]
    assert entering.min() < 0 and torch.equal(leaving, entering.relu())


def test_a_glob_stands_for_the_modules_that_it_matches():
    model, x = Small(), images()
    seen = next(se.capture(model, [x], ["res.conv*"], batchnorm="omitted"))
    assert list(seen) == ["res.conv1", "res.conv2"]
    close(seen["res.conv2"][1], boundary(model, x, "res.conv2", "res.conv2")[1])
