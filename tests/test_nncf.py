"""`se.nncf`: the extractor's signature, and the plug-in."""

import copy
from unittest import mock

import pytest
import torch
from nncf.quantization.advanced_parameters import AdvancedBiasCorrectionParameters
from nncf.quantization.algorithms.fast_bias_correction import torch_backend
from torch import nn

import subgraph_extract as se

from .helpers import Net, Small, close, images, nncf_graph, nncf_quantized

ENDS = ["up/conv_transpose2d/0"], ["up_bn/batch_norm/0"]


def test_extract_model_sees_changed_weights():
    model = nncf_quantized(Small(groups=2), [x := images()])
    graph = nncf_graph(model, x)
    for _ in range(2):
        entering, leaving = next(se.capture(model, [x], ["up"]))["up"]
        close(se.nncf.extract_model(model, graph, *ENDS)(entering), leaving)
        model.up.weight.data.neg_()


def test_it_agrees_with_nncfs_own_extractor():
    model = nncf_quantized(Small(), [x := images()])
    arguments = model, nncf_graph(model, x), ["conv/conv2d/0"], ["bn/batch_norm/0"]
    close(se.nncf.extract_model(*arguments)(x), torch_backend.extract_model(*arguments)(x))


def test_one_call_reads_only_its_region():
    model = nncf_quantized(Small(), [x := images()])
    graph = nncf_graph(model, x)
    with (
        mock.patch.object(graph, "get_all_nodes", side_effect=AssertionError),
        mock.patch.object(graph, "get_input_edges", wraps=graph.get_input_edges) as reads,
    ):
        se.nncf.extract_model(model, graph, *ENDS)
    assert not any("conv2d" in call.args[0].node_name for call in reads.call_args_list)


def corrected(model, data, bits=8):
    always = AdvancedBiasCorrectionParameters(threshold=1e9)
    return nncf_quantized(
        model, data, bits, disable_bias_correction=False, bias_correction_params=always
    )


def test_the_plugin_corrects_transposed_convs_and_leaves_the_rest_as_before():
    model, data = Small(), [images(1) + 1 for _ in range(4)]
    before = corrected(model, data).state_dict()
    with se.nncf.plugin():
        after = corrected(model, data).state_dict()
    changed = {name for name in before if not torch.allclose(before[name], after[name], atol=1e-6)}
    assert changed == {"up_bn.bias"}


@pytest.mark.parametrize("size", [4, 8, 32])
@pytest.mark.parametrize("geometry", [(3, 1, 1), (4, 2, 1), (3, 2, 0)])
def test_the_plugin_does_no_harm_at_the_borders(size, geometry):
    model = Net(lambda m, x: m.up(x), up=nn.ConvTranspose2d(3, 8, *geometry))
    data = [images(1, size) + 2 for _ in range(8)]
    plain = corrected(model, data, 4)
    with se.nncf.plugin():
        mended = corrected(model, data, 4)
    x = torch.cat(data)
    assert (mended(x) - model(x)).norm() < (plain(x) - model(x)).norm()


def test_the_plugin_is_undone_after_an_exception():
    original = torch_backend.extract_model
    with pytest.raises(KeyError), se.nncf.plugin():
        assert torch_backend.extract_model is not original
        raise KeyError
    assert torch_backend.extract_model is original


def test_an_nncf_that_does_not_fit_is_refused(monkeypatch):
    monkeypatch.delattr(torch_backend, "extract_model")
    with pytest.raises(se.ExtractionError, match="does not fit"), se.nncf.plugin():
        pass


def test_the_fx_back_end(monkeypatch):
    import nncf
    from nncf.experimental.torch.fx.model_transformer import FXModelTransformer
    from nncf.experimental.torch.fx.nncf_graph_builder import GraphConverter

    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 4, 3, 2)
    model, x = nn.Sequential(*layers).eval(), 1 + torch.randn(4, 3, 8, 8)
    model[0].bias.data.fill_(1)  # NNCF leaves a bias that would change by much of itself.

    def quantized():
        return nncf.quantize(
            torch.export.export(copy.deepcopy(model), (x,)).module(), nncf.Dataset([x])
        )

    theirs = quantized()
    monkeypatch.setattr(FXModelTransformer, "_apply_model_extraction", staticmethod(pytest.fail))
    with se.nncf.plugin():
        ours = quantized()
    (first, second), (their_first, _) = (
        se.extract_layers(each, x).values() for each in (ours, theirs)
    )
    assert torch.allclose(first.bias, their_first.bias, atol=1e-6)
    assert not torch.equal(first.bias, model[0].bias) and not torch.equal(
        second.bias, model[2].bias
    )
    graph = GraphConverter.create_nncf_graph(ours)
    (name,) = (node.node_name for node in graph.get_nodes_by_types(["conv2d"]))
    entering, leaving = next(se.capture(ours, [x], [name]))[name]
    close(se.nncf.extract_model(ours, graph, [name], [name])(entering), leaving)
