"""Brevitas, AIMET and ModelOpt, each with its real package."""

import copy

import pytest
from torch import nn

import subgraph_extract as se

from ..helpers import Small, close, images, randomised, unchanged


def brevitas(model, x):
    import brevitas.nn as qnn

    layers = nn.Sequential(
        qnn.QuantIdentity(return_quant_tensor=True),
        qnn.QuantConv2d(3, 8, 3, weight_bit_width=4, weight_scaling_per_output_channel=True),
        nn.BatchNorm2d(8),
        qnn.QuantReLU(return_quant_tensor=True),
        qnn.QuantConvTranspose2d(8, 8, 3, 2, groups=2),
        nn.BatchNorm2d(8),
        qnn.QuantLinear(13, 4),
    )
    layers(x)
    return randomised(layers)


def aimet(model, x):
    from aimet_torch import QuantizationSimModel

    simulation = QuantizationSimModel(model, x)
    simulation.compute_encodings(lambda model: model(x))
    return simulation.model


def modelopt(model, x):
    import modelopt.torch.quantization as mtq

    return mtq.quantize(model, mtq.INT8_DEFAULT_CFG, lambda model: model(x))


@pytest.fixture(params=[brevitas, aimet, modelopt])
def model(request):
    return request.param(Small(groups=2), images())


def test_blocks_verify_and_have_grids(model):
    x = images()
    with unchanged(model):
        for mode in ("frozen", "folded", "omitted"):
            report = se.verify(model, x, batchnorm=mode)
            assert report.ok and not report.skipped and len(report) >= 3, report
        blocks = se.extract_layers(model, x)
    assert all(block.layer.grid for block in blocks.values())


def test_the_whole_model_as_a_region(model):
    x = images()
    close(copy.deepcopy(se.extract_model(model, [""], [""], example_inputs=x))(x), model(x))
