"""The models that the benchmarks measure."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import subgraph_extract as se
from examples.models import encoder_decoder
from subgraph_extract.cli.images import MEAN, STD
from subgraph_extract.cli.quantize import quantize
from subgraph_extract.errors import first_line

from . import common, recipes

# Name: input shape, without the batch.
ARCHITECTURES = {
    **dict.fromkeys(
        f"timm:{name}"
        for name in [
            "resnext50_32x4d",
            "tf_efficientnet_b0",
            "mobilenetv3_small_100",
            "convnext_atto",
            "regnety_002",
            "densenet121",
            "repvgg_a0",
            "ghostnet_100",
            "res2net50_26w_4s",
            "nf_resnet26",
            "mixnet_s",
            "resnest14d",
            "vit_tiny_patch16_224",
            "swin_tiny_patch4_window7_224",
            "levit_128s",
            "mobilevit_xxs",
            "mixer_s32_224",
            "hrnet_w18_small",
        ]
    ),
    **dict.fromkeys(
        f"torchvision:{n}" for n in ("shufflenet_v2_x0_5", "squeezenet1_1", "googlenet")
    ),
    "torchvision:lraspp_mobilenet_v3_large": (3, 128, 128),
    "torchvision:deeplabv3_mobilenet_v3_large": (3, 128, 128),
    "torchvision:r2plus1d_18": (3, 4, 56, 56),
    "torchvision:mc3_18": (3, 4, 56, 56),
}


def architecture(name: str) -> tuple[nn.Module, Tensor]:
    """With random weights and batch-norm statistics."""
    zoo, _, model = name.partition(":")
    torch.manual_seed(0)
    if zoo == "timm":
        import timm

        built = timm.create_model(model)
    else:
        import torchvision

        options = {"weights_backbone": None} if "mobilenet" in model else {}
        built = torchvision.models.get_model(
            model, **options, **({"init_weights": False} if model == "googlenet" else {})
        )
    return randomised(built), torch.randn(1, *(ARCHITECTURES.get(name) or (3, 224, 224)))


@torch.no_grad()
def randomised(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_var.uniform_(0.7, 2.0)
            module.weight.uniform_(0.3, 1.2)
            module.running_mean.normal_(std=0.1)
            module.bias.normal_(std=0.1)
    return model.eval()


def pretrained(name: str) -> nn.Module:
    """timm's, or else with seeded random weights. `common.publish` says which."""
    torch.manual_seed(0)
    try:
        import timm

        tag = ".a1_in1k" if name in ("resnet18", "resnet50") else ""
        model, common.WEIGHTS[name] = timm.create_model(name + tag, pretrained=True), "pretrained"
    except Exception as error:  # The hub's client has many kinds of error.
        common.WEIGHTS[name] = (
            f"seeded random, as none could be downloaded ({first_line(error)[:80]})"
        )
        print(f"{name}: {common.WEIGHTS[name]}", file=sys.stderr)
        model = resnet50() if name == "resnet50" else architecture(f"timm:{name}")[0]
    return model.eval()


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        relu = nn.ReLU()
        self.main = nn.Sequential(
            conv_bn(inputs, width, 1),
            relu,
            conv_bn(width, width, 3, stride),
            relu,
            conv_bn(width, 4 * width, 1),
        )
        self.skip = nn.Identity() if inputs == 4 * width else conv_bn(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.skip(x)).relu()


def conv_bn(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def resnet50() -> nn.Module:
    """Built here, for machines that have no model zoo."""
    torch.manual_seed(0)
    parts, inputs = [conv_bn(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in {64: 3, 128: 4, 256: 6, 512: 3}.items():
        for position in range(count):
            parts.append(Bottleneck(inputs, width, 2 if width > 64 and not position else 1))
            inputs = 4 * width
    return randomised(
        nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))
    )


def chain(units: int) -> nn.Module:
    return randomised(
        nn.Sequential(*(nn.Sequential(conv_bn(4, 4, 3), nn.ReLU()) for _ in range(units)))
    )


def seven_bit(model: nn.Module, x: Tensor, transformer: bool = False) -> nn.Module:
    """NNCF's int8, with weights of 7 bits: with 8, integer kernels saturate without VNNI."""
    import nncf

    kind = nncf.ModelType.TRANSFORMER if transformer else None
    return quantize(
        model, list(x.split(1)), "int8", model_type=kind, overflow_fix=nncf.OverflowFix.ENABLE
    )


def from_imagenet_to_unit(x: Tensor) -> Tensor:
    """Images that were normalised as for ImageNet, scaled from -1 to 1 instead."""
    mean, std = (x.new_tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    return 2 * (x * std + mean) - 1


def transformers() -> Iterator[tuple[str, nn.Module, Any]]:
    """Pretrained language, speech and vision models, each with inputs."""
    import torchvision

    ids, image = {"input_ids": torch.randint(1000, (2, 16))}, torch.randn(1, 3, 224, 224)
    yield "distilgpt2", recipes.from_hub("distilbert/distilgpt2"), ids
    for dtype in (torch.float32, torch.bfloat16):
        model = recipes.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)
        name = f"SmolLM2, {str(dtype).removeprefix('torch.')}"
        yield name, model, ids
        yield f"{name}, int8", recipes.int8_weights(model, [ids]), ids
        yield f"{name}, int4", recipes.int4_weights(model, [ids]), ids
    speech = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": ids["input_ids"][:1]}
    yield "whisper-tiny", recipes.from_hub("openai/whisper-tiny"), speech
    yield "dinov2-small", recipes.from_hub("facebook/dinov2-small"), image
    yield "torchvision's vit_b_32, random", torchvision.models.vit_b_32().eval(), image


def subject(quick: bool, device: torch.device) -> tuple[nn.Module, Tensor]:
    """What the speed benchmarks run: ResNet-50, quantized by NNCF if that is installed."""
    model, size = (encoder_decoder(4), 16) if quick else (pretrained("resnet50"), 224)
    x = torch.randn(1, 3, size, size)
    if common.installed("nncf"):
        model = seven_bit(model, x)
    return model.to(device), x.to(device)


def blocks_and_inputs(model: nn.Module, x: Tensor) -> dict[str, tuple[se.Block, Tensor]]:
    """The convolutions that have a batch norm, each with what enters it in the model."""
    found = next(se.capture(model, [x]))
    blocks = se.extract_layers(model, x).items()
    return {name: (block, found[name][0]) for name, block in blocks if block.batchnorm is not None}
