"""NNCF 2 patches torch when it is imported, so these tests have a process of their own."""

import nncf
import nncf.torch
import pytest
from nncf.torch.extractor import extract_model

import subgraph_extract as se

from ..helpers import LAYERS, Small, close, images, nncf_quantized, unchanged

CONV, NORM = "Small/Conv2d[conv]/conv2d_0", "Small/BatchNorm2d[bn]/batch_norm_0"


@pytest.fixture
def network():
    assert nncf.__version__.startswith("2.")
    return nncf_quantized(Small(groups=2), [images()])


@pytest.mark.parametrize("last", [CONV, NORM])
def test_it_agrees_with_nncfs_own_extractor(network, last):
    x = images(3, 10)
    with unchanged(network):
        block = se.extract_model(network, [CONV], [last])
    close(block(x), extract_model(network, [CONV], [last])(x))
    assert block.layer.grid is not None


def test_transposed_conv(network):
    ends = (
        ["Small/ConvTranspose2d[up]/conv_transpose2d_0"],
        ["Small/BatchNorm2d[up_bn]/batch_norm_0"],
    )
    assert se.verify(network, images(), blocks={"up": se.extract_model(network, *ends)}).ok


def test_every_layer_verifies(network):
    report = se.verify(network, images(), batchnorm="folded")
    assert report.ok and [row["name"] for row in report] == LAYERS


def test_the_whole_model_as_a_region(network):
    x = images()
    close(se.extract_model(network, [""], [""])(x), network(x))


def test_the_plugin_is_refused():
    with pytest.raises(se.ExtractionError, match="does not fit"), se.nncf.plugin():
        pass
