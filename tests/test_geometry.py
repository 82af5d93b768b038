"""Any convolution with any batch norm is extracted exactly."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import subgraph_extract as se

from .helpers import close, randomised

TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10, torch.bfloat16: 4e-2, torch.float16: 5e-3}


@st.composite
def layers(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def sizes(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    channels = [groups * draw(st.integers(1, 3)) for _ in range(2)]
    given = {"stride": sizes(1, 3), "dilation": sizes(1, 2), "padding": sizes(0, 2)}
    given |= {"groups": groups, "bias": draw(st.booleans())}
    if draw(st.booleans()):
        extra = tuple(draw(st.integers(0, stride - 1)) for stride in given["stride"])
        kind, given["output_padding"] = f"ConvTranspose{rank}d", extra
    else:
        kind = f"Conv{rank}d"
        given["padding_mode"] = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
        if draw(st.booleans()):
            given |= {"stride": 1, "padding": draw(st.sampled_from(["same", "valid"]))}
    torch.manual_seed(draw(st.integers(0, 100)))
    norm = draw(st.sampled_from([getattr(nn, f"BatchNorm{rank}d"), nn.SyncBatchNorm]))
    model = nn.Sequential(
        getattr(nn, kind)(*channels, sizes(1, 3), **given),
        norm(channels[1], eps=draw(st.sampled_from([1e-5, 0.1])), affine=draw(st.booleans())),
    )
    return randomised(model), [(n, channels[0], *sizes(6, 8)) for n in (2, 1)]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(layers(), st.sampled_from(list(TOLERANCES)), st.booleans())
def test_blocks_equal_the_source_at_another_size(drawn, dtype, symbolic):
    model, shapes = drawn
    model = model.to(dtype)
    example, x = (torch.randn(shape).to(dtype) for shape in shapes)
    graph = se.trace(torch.fx.symbolic_trace(model)) if symbolic else se.trace(model, example)
    for mode, expected in [("frozen", model(x)), ("folded", model(x)), ("omitted", model[0](x))]:
        block = se.extract_layers(graph, batchnorm=mode)["0"]
        assert (block.batchnorm is not None) == (mode == "frozen")
        close(block(x), expected, TOLERANCES[dtype])
