"""Quantizers that are switched off, widened, added and shared; and the models that result."""

import copy
import json
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import subgraph_extract as se
from subgraph_extract.extract.extraction import program_of
from subgraph_extract.extract.placement import Edit, Entry, History
from subgraph_extract.extract.placing import edited

from .helpers import (
    Net,
    Rounder,
    Small,
    calibrated,
    close,
    compressed,
    images,
    mlp,
    nncf_quantized,
    output,
    pt2e,
    rounded,
    sqnr,
    tokens,
    unchanged,
    whole,
)


def by_hand(model, data):
    result = rounded(model, 8)
    result.res = nn.Sequential(Rounder(0.05), result.res, Rounder(0.05)).eval()
    return result


TOOLKITS = {
    "nncf": nncf_quantized,
    "pt2e": lambda model, data: pt2e(model, data[0]),
    "hand": by_hand,
    "graph": lambda model, data: placed(model, nncf_quantized(model, data), data),
}


def placed(model, quantized, data, runtime="onnxruntime"):
    return se.retarget(model, quantized, data, runtime=runtime, progress=False, timed=False)


@pytest.fixture(scope="module", params=TOOLKITS)
def twins(request):
    torch.manual_seed(0)
    model, data = Small(), [images(4) for _ in range(4)]
    return model, TOOLKITS[request.param](model, data), data


def activations(model, x):
    return {k: q for k, q in se.trace(model, x).quantizers.items() if q.role == "activation"}


def slope(model):
    """Its answer to a change that is far less than a step of any quantizer."""
    return lambda x: output(model, 1.002 * x) - output(model, x)


def test_switching_all_off_gives_the_float_activations_and_keeps_the_other_names(twins):
    model, quantized, data = twins
    edited, names = copy.deepcopy(quantized), list(activations(quantized, data[0]))
    for count, name in enumerate(names, 1):
        se.write_back(edited, {name: None}, example_inputs=data[0])
        assert list(activations(edited, data[0])) == names[count:]
    assert sqnr(slope(edited), slope(model), data) > 15 > sqnr(slope(quantized), slope(model), data)
    with unchanged(quantized):
        at_once = se.place(quantized, data[0], dict.fromkeys(names))
    assert torch.equal(output(at_once, data[1]), output(edited, data[1]))


def test_widening_by_label(twins):
    _, quantized, data = twins
    found = activations(quantized, data[0])
    wide = se.place(quantized, data[0], {q.label: q.grid.replace(bits=16) for q in found.values()})
    assert {k: q.grid.bits for k, q in activations(wide, data[0]).items()} == dict.fromkeys(
        found, 16
    )
    exact = se.place(quantized, data[0], dict.fromkeys(found))
    assert sqnr(wide, exact, data) > sqnr(quantized, exact, data) + 10  # Both still clip.


def test_a_new_quantizer_is_shared_by_two_places():
    model = Net(lambda m, x: m.a(x) + m.b(x), a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(3, 4, 1))
    grid, x = se.Grid(torch.tensor(0.1), torch.tensor(0).int(), -8, 7, None), images()
    result = se.place(model, x, {("a", "b"): grid})
    with torch.no_grad():
        close(result(x), Rounder(0.1, -8, 7)(model.a(x)) + Rounder(0.1, -8, 7)(model.b(x)))
    assert len(activations(result, x)) == 1


def test_two_old_quantizers_become_one():
    model = Net(lambda m, x: m.a(x) + m.b(x.sin()), a=Rounder(0.01), b=Rounder(0.5))
    grid, x = se.Grid(torch.tensor(0.1), torch.tensor(0).int(), -8, 7, None), images()
    result = se.place(model, x, {tuple(activations(model, x)): grid})
    close(output(result, x), Rounder(0.1, -8, 7)(x) + Rounder(0.1, -8, 7)(x.sin()))
    assert len(activations(result, x)) == 1


def test_every_call_takes_a_retargeted_model(twins, path):
    model, quantized, data = twins
    with unchanged(model, quantized):
        result = placed(model, quantized, data)
    x, expected = data[0], output(result, data[0])
    assert sqnr(result, model, data) > 20
    assert se.verify(result, x) and len(se.compare(model, result, data)) == 5
    assert all(row["label"] for row in se.sensitivity(model, result, data))
    for same in (whole(result, x), copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert torch.equal(output(same, x), expected)
    assert sqnr(se.accelerate(result, x), result, data) > 30
    better = calibrated(model, result, data, steps=["ranges", "scales", "rounding", "bias"])
    se.export_onnx(better, x, path, runtime="onnxruntime")
    proof = se.verify_onnx(better, data[1], path)
    assert proof.ok and all(proof[row["name"]]["integer"] for row in proof.rows[:3])


@pytest.mark.parametrize("call", ["calibrate", "retarget", "place"])
def test_save_and_load_to_the_bit(twins, call, tmp_path):
    model, quantized, data = twins
    name = next(iter(activations(quantized, data[0])))
    result = {
        "calibrate": lambda: calibrated(model, quantized, data),
        "retarget": lambda: placed(model, quantized, data),
        "place": lambda: se.place(quantized, data[0], {name: None}),
    }[call]()
    se.save(result, file := tmp_path / "model.pt")
    assert safetensors.torch.load_file(file)
    assert torch.equal(output(se.load(Small(), file), data[1]), output(result, data[1]))


def test_packed_weights_are_saved(tmp_path):
    model, data = mlp(), [tokens() for _ in range(4)]
    result = calibrated(model, compressed(model, data, "INT4_ASYM", group_size=32), data)
    se.save(result, file := tmp_path / "model.safetensors")
    assert torch.equal(output(se.load(mlp(), file), data[0]), output(result, data[0]))


def test_files_that_cannot_be_loaded(twins, tmp_path):
    model, quantized, data = twins
    se.save(placed(model, quantized, data), file := tmp_path / "model.safetensors")
    with pytest.raises(se.ExtractionError, match="does not fit"):
        se.load(mlp(), file)
    notes = {"version": "99", "nncf_config": json.dumps({})}
    safetensors.torch.save_file({"x": torch.ones(1)}, later := tmp_path / "later", notes)
    with pytest.raises(se.ExtractionError, match="Upgrade"):
        se.load(model, later)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(se.ExtractionError, match="truncated"):
        se.load(model, file)


def test_a_quantizer_that_goes_leaves_a_copy_for_a_reader_that_overwrites():
    def forward(m, x):
        y = m.rounder(x).relu_()
        return m.conv(x) + y

    model = Net(forward, rounder=Rounder(1e-4, -32768, 32767), conv=nn.Conv2d(3, 3, 1))
    ((name, found),) = activations(model, x := images() / 2).items()
    close(se.place(model, x, {name: None, "conv": found.grid})(x), model(x), 1e-3)


def test_a_reader_may_overwrite_what_another_has_read():
    def forward(m, x):
        y = x.tanh()
        z = y.add_(m.a(y).relu())
        return m.b(z) + m.c(y)

    model = Net(forward, **{name: nn.Conv2d(3, 3, 1) for name in "abc"})
    data = [images(16), images(16)]
    assert sqnr(placed(model, rounded(model, 7), data), model, data) > 25


def test_a_placed_model_shares_no_memory_with_its_source():
    model = Net(lambda m, x: m.rounder(m.conv(x)), conv=nn.Conv2d(3, 128, 4), rounder=Rounder(0.05))
    (found,) = activations(model, x := images()).values()
    result = se.place(model, x, {"conv": found.grid})
    with unchanged(model), torch.no_grad():
        for parameter in result.parameters():
            parameter.zero_()


def test_a_range_that_trains_still_does_with_another_grid():
    model, x = Small(), images(16)
    source = se.quantize(model, [x], runtime="onnxruntime", progress=False)
    name, found = next(iter(activations(source, x).items()))
    wider = found.grid.replace(scale=2 * found.grid.scale)
    result = se.place(source, x, {name: wider, "res.bn2": wider})
    before, after = ({k for k, _ in m.named_parameters() if "range" in k} for m in (source, result))
    assert before and before <= after


def test_writes_keep_their_targets_when_earlier_nodes_go():
    def forward(m, x):
        y = m.conv(m.rounder(x))
        y[:, 0].zero_()
        return y + 1

    model = Net(forward, rounder=Rounder(0.05), conv=nn.Conv2d(3, 3, 1))
    program = program_of(model, images())
    tape = edited(program, Edit([Entry(name, None) for name in program.quantizers])).tape
    assert [tape.nodes[base].kind for base in tape.overwritten] == ["conv2d"]


def test_a_placed_model_that_overwrites_its_input_leaves_the_callers():
    model = Net(lambda m, x: m.conv(x.mul_(2)), conv=nn.Conv2d(3, 3, 1))
    x = images(16)
    result, given = placed(model, rounded(model, 7), [x.clone()]), x.clone()
    assert sqnr(lambda x: result(given), lambda x: model(x.clone()), [x]) > 25
    assert torch.equal(given, x)


def test_a_history_is_read_as_it_was_written():
    history = History(frozenset({"a"}), {}, True, "openvino", "vnni")
    history.attach_to(model := nn.Identity())
    assert History.of(model) == history
