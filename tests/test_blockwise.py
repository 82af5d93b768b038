"""`blockwise`: the stages make up the model, and what they learn is kept."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subgraph_extract as se
from subgraph_extract.extract.extraction import program_of
from subgraph_extract.ir.interpreter import Cursor, Interpreter

from .helpers import (
    Net,
    Residual,
    Small,
    boundary,
    close,
    images,
    llama,
    mlp,
    nncf_quantized,
    output,
    pt2e,
    rounded,
    sentences,
    sqnr,
    unchanged,
)

TOOLKITS = {
    "nncf": lambda model, data: nncf_quantized(model, data, 4),
    "pt2e": lambda model, data: pt2e(model, data[0]),
    "ours": lambda model, data: se.quantize(model, data, runtime="onnxruntime", progress=False),
}


def stages_of(*arguments, **options):
    return se.blockwise(*arguments, progress=False, **options)


def train(stage):
    tensors = list(stage.region.requires_grad_().parameters())
    optimizer = torch.optim.Adam(
        [{"params": x, "lr": 0.003 * float(x.data.abs().mean())} for x in tensors]
    )
    for inputs, target in list(stage.batches) * 3:
        optimizer.zero_grad()
        F.mse_loss(stage.region(*inputs), target).backward()
        optimizer.step()


def outputs_of(stage):
    with torch.no_grad():
        return [stage.region(*inputs) for inputs, _ in stage.batches]


@pytest.mark.parametrize("budget", [2**30, 0])
@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_each_stage_gets_what_the_edited_ones_give(toolkit, budget):
    model, data = Small(), [images(4), images(4), images(3)]
    quantized, names, last = TOOLKITS[toolkit](model, data), [], data
    with unchanged(model, quantized):
        for stage in (stages := stages_of(model, quantized, data, memory_budget=budget)):
            for (inputs, _), expected in zip(stage.batches, last, strict=True):
                close(inputs[0], expected, 1e-5)
            if stage.name == "res":
                close(stage.batches[0][1], boundary(model, data[0], "res", "res")[1])
            before = outputs_of(stage)
            train(stage)
            names.append(stage.name)
            last, target = outputs_of(stage), stage.batches[-1][1]
            assert not torch.equal(before[0], last[0])
    assert names == ["conv", "res", "up", "fc"] and len(stages) == 4
    close(target, model(data[-1]))
    close(output(stages.model, data[0]), last[0], 1e-5)
    assert all(x.grid for x in se.trace(stages.model, data[0]).layers if x.name != "up")
    with pytest.raises(se.ExtractionError, match="moved on"):
        stage.batches[0]
    with pytest.raises(se.ExtractionError, match="used up"):
        iter(stages)


def test_a_named_stage_may_pass_a_tensor_on_or_leave_it_unused():
    """As T5's blocks pass on their position bias."""

    class Unit(nn.Linear):
        def forward(self, x, bias, unused):
            return super().forward(x + bias), bias

    def forward(m, x):
        bias, unused = x.tanh(), x.sin()
        for unit in m.units:
            x, bias = unit(x, bias, unused)
        return x

    model, x = Net(forward, units=nn.ModuleList(Unit(4, 4) for _ in range(3))), torch.randn(8, 4)
    for stage in se.blockwise(model, rounded(model, 8), [x], names=["units.*"], progress=False):
        inputs, (y, bias) = stage.batches[0]
        assert torch.equal(bias, x.tanh())
        close(stage.region(*inputs)[0], y, 0.05)
    assert torch.equal(y, output(model, x))


def test_a_value_that_is_kept_for_a_stage_is_freed_after_it():
    tape = program_of(Net(lambda m, x: x.sin().cos().tanh().exp()), x := images()).tape
    given, sin, _, _, exp = tape.nodes
    interpreter, cursor = Interpreter(tape.nodes[1:], [exp]), Cursor({given.index: x})
    interpreter.keep_until({sin.index: exp.index})
    interpreter.run(cursor, stop=exp.index)
    assert torch.equal(cursor.values[sin.index], x.sin())
    interpreter.run(cursor)
    assert list(cursor.values) == [exp.index]


def test_a_transformer_with_padding():
    def batch(length):
        mask = torch.arange(length) < torch.randint(2, length + 1, (4, 1))
        return sentences(4, length) | {"attention_mask": mask.long()}

    model, data = llama(), [batch(length) for length in (6, 9, 7)]
    stages = stages_of(model, TOOLKITS["ours"](model, data), data)
    for stage in stages:
        train(stage)
        assert (
            sqnr(
                lambda x, s=stage: s.region(*x),
                lambda _, s=stage: s.batches[1][1],
                [stage.batches[1][0]],
            )
            > 15
        )
        last = outputs_of(stage)
    assert len(stages) == 5
    assert torch.equal(stage.masks[1], data[1]["attention_mask"].bool())
    close(output(stages.model, data[1]), last[1])


def test_a_stage_ends_before_the_next_ones_smoothing():
    model, data = mlp(16, 32, 8), [torch.randn(32, 16)]
    model.layers[0].weight.data[::8] *= 100
    model.layers[2].weight.data[:, ::8] /= 100
    quantized = TOOLKITS["ours"](model, data)
    assert quantized.quantization_report["layers.2"]["smoothed"]
    for stage in (stages := stages_of(model, quantized, data)):
        close(outputs_of(stage)[0], stage.batches[0][1], 0.05)
    assert len(stages) == 2


def test_tensors_that_no_later_stage_needs_do_not_join_stages():
    """One is an output too, as a cache is. The other is only used for nothing."""

    def forward(m, x):
        first = m.layers[0](x)
        second = m.layers[1](first.relu())
        y = m.layers[3](m.layers[2](second.relu()).relu())
        return y, first, [y + second + x][:0]

    model = Net(forward, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(4))).eval()
    data = [torch.randn(8, 4)]
    for stage in (stages := stages_of(model, rounded(model, 8), data)):
        close(outputs_of(stage)[0], stage.batches[0][1], 0.05)
    assert len(stages) == 4


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_size_that_varies_passes_beside_the_data(is_exported):
    def forward(m, x):
        length = x.shape[1]
        return m.layers(x.flatten(0, 1)).view(-1, length, 4) / length

    model = Net(forward, layers=mlp(4, 4, 4, 4).layers).eval()
    data = [torch.randn(2, 3, 4), torch.randn(2, 5, 4)]
    quantized, free = rounded(model, 8), {1: torch.export.Dim.DYNAMIC}
    if is_exported:
        quantized = torch.export.export(quantized, (data[0],), dynamic_shapes=[free]).module()
    for stage in (stages := stages_of(model, quantized, data)):
        train(stage)
        last = outputs_of(stage)
    assert len(stages) == 3
    for x, y in zip(data, last, strict=True):
        close(y, output(stages.model, x), 1e-5)


def test_a_glob_names_the_outermost_modules():
    model, data = llama(), [sentences(4, 6)]
    stages = stages_of(model, TOOLKITS["ours"](model, data), data, names=["model.layers.*"])
    assert [stage.name for stage in stages] == ["model.layers.0", "model.layers.1"]


def test_named_stages_and_a_loop_that_stops_early():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), Residual(4), Residual(4), Residual(4)).eval()
    quantized = rounded(model, 4)
    data = [images(4)]
    for stage in (stages := stages_of(model, quantized, data, names=["3", "1"])):
        close(stage.batches[0][1], boundary(model, data[0], stage.name, stage.name)[1])
        train(stage)
        break
    assert stage.name == "1"
    close(boundary(stages.model, data[0], "1", "1")[1], outputs_of(stage)[0], 1e-5)
    with pytest.raises(se.ExtractionError, match="overlaps"):
        stages_of(model, quantized, data, names=["1", "1.conv2"])


def test_a_stage_aims_at_all_of_an_output_that_a_pooler_reads():
    def forward(m, x):
        hidden = m.body(x)
        return hidden, m.pooler(hidden[:, 0])

    model = Net(forward, body=nn.Linear(8, 16), pooler=nn.Linear(16, 4))
    stages = stages_of(model, rounded(model), [x := torch.randn(4, 5, 8)])
    close(next(iter(stages)).batches[0][1], model(x)[0])
