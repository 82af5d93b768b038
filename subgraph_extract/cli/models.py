"""Builds the model that MODEL names, and asks it what inputs it takes."""

import argparse
import functools
import inspect
import sys
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from ..errors import ExtractionError, suggest
from ..frontends.fx_graph import stored_inputs
from ..support.inputs import Spec
from ..support.models import as_module, is_a
from . import hugging_face
from .config import construct, locate, split
from .programs import load_program

_ZOOS = ("timm", "torchvision")
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".pkl")


def build_model(options: argparse.Namespace, device: torch.device) -> nn.Module:
    """Without its checkpoint. Random weights are the same on every run."""
    name, arguments = split("model", options.sections.get("model", options.model))
    if options.model not in (None, name):  # The config's arguments are for another model.
        name, arguments = options.model, {}
    zoo, _, architecture = name.partition(":")
    asked = arguments.pop("pretrained", False) if zoo in _ZOOS else False
    pretrained = asked if options.pretrained is None else options.pretrained
    if zoo == "hf":
        return construct(name, functools.partial(hugging_face.load, architecture), arguments).eval()
    if name.lower().endswith(".onnx"):
        raise ExtractionError(
            f"{name} is an ONNX file, and MODEL must be the PyTorch model that it was made from. "
            "Name that, as in timm:resnet18, hf:NAME, net.py:build or model.pt2."
        )
    if pretrained and zoo not in _ZOOS:
        raise ExtractionError(
            "--pretrained is for timm: and torchvision: models. Use --checkpoint."
        )
    if name.lower().endswith(".pt2"):
        return load_program(Path(name), device, options.allow_pickle)
    if name.lower().endswith(_CHECKPOINTS) and zoo not in _ZOOS:
        raise ExtractionError(
            f"{name} holds weights, and MODEL says how to build their model. Name that, as in "
            f"timm:resnet18 or net.py:build, and pass --checkpoint {name}."
        )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        factory = _zoo_factory(zoo, architecture, pretrained) if zoo in _ZOOS else locate(name)
        model = factory if isinstance(factory, nn.Module) else construct(name, factory, arguments)
    if not (pretrained or options.checkpoint or {"weights", "checkpoint_path"} & arguments.keys()):
        _note_random_weights(name, options, is_known=zoo in _ZOOS)
    module = as_module(model)
    return module if isinstance(module, fx.GraphModule) else module.eval()


def _note_random_weights(name: str, options: argparse.Namespace, is_known: bool) -> None:
    """A factory of the user's may load its own. For `export`, those of `--quantized` will do."""
    if options.command == "export" and options.quantized:
        return
    unless = "" if is_known else ", unless it loads its own"
    flags = "--pretrained or --checkpoint" if is_known else "--checkpoint"
    note = f"{name} has random weights{unless}. For trained ones, pass {flags}."
    if is_known and options.command in ("export", "ship") and not options.random_weights:
        raise ExtractionError(f"{note} To write a file of random ones, pass --random-weights.")
    print(note, file=sys.stderr)


def known_inputs(model: nn.Module) -> list[Any] | None:
    """The shapes of the model's inputs, if it remembers them."""
    if isinstance(model, fx.GraphModule):
        return stored_inputs(model)
    if hugging_face.is_pretrained_model(model) and (known := hugging_face.known_shape(model)):
        return [hugging_face.spec(model, known)]
    size = getattr(model, "pretrained_cfg", {}).get("input_size")
    if size is None:
        return None
    fixed = getattr(getattr(model, "patch_embed", None), "img_size", None)
    shape = 1, image_channels(model) or size[0], *(fixed or size[1:])
    return [Spec(shape, torch.float32)]


def image_channels(model: nn.Module) -> int | None:
    """As timm's models say, or else those of the first layer, if that is a 2-D convolution."""
    if isinstance(said := getattr(model, "in_chans", None), int):
        return said  # Pixels may be moved into channels before that layer.
    kinds = nn.modules.conv._ConvNd, nn.Linear, nn.Embedding
    first = next((module for module in model.modules() if isinstance(module, kinds)), None)
    return first.in_channels if isinstance(first, nn.Conv2d) else None


def preprocessing(model: nn.Module) -> dict[str, Any]:
    """The arguments of `ImageFolder` that the model asks for."""
    if any(is_a(module, "GeneralizedRCNNTransform") for module in model.children()):
        return {"mean": [0.0], "std": [1.0]}  # A detector normalises for itself.
    facts = getattr(model, "pretrained_cfg", {})
    keys = ("mean", "std", "crop_pct", "crop_mode", "interpolation")
    return {key: facts[key] for key in keys if facts.get(key)}


def _zoo_factory(zoo: str, name: str, pretrained: bool) -> Any:
    try:
        library = locate("timm:models" if zoo == "timm" else "torchvision:models")
    except ExtractionError as error:
        raise ExtractionError(f"{zoo}: models need that package: pip install {zoo}") from error
    known = library.list_models()
    if name.partition(".")[0] not in known and not name.startswith(("hf-hub:", "local-dir:")):
        raise ExtractionError(f"{zoo} has no model {name!r}. {suggest(name, known)}")
    if zoo == "timm":
        return functools.partial(library.create_model, name, pretrained=pretrained)
    return functools.partial(_torchvision, library, name, pretrained)


def _torchvision(library: Any, name: str, pretrained: bool, /, **arguments: Any) -> nn.Module:
    """It is told its input as a timm model is."""
    builder, weights = library.get_model_builder(name), library.get_model_weights(name).DEFAULT
    defaults: dict[str, Any] = {"weights": weights if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        defaults["weights_backbone"] = None  # Or it would be downloaded unasked.
    model, transform = builder(**defaults | arguments), weights.transforms()
    size = list(getattr(transform, "crop_size", [224]))
    if ".video." not in builder.__module__:
        facts = {key: getattr(transform, key) for key in ("mean", "std") if hasattr(transform, key)}
        if hasattr(transform, "crop_size"):
            facts["crop_pct"] = size[0] / transform.resize_size[0]
            facts["interpolation"] = transform.interpolation.value
        model.pretrained_cfg = {"input_size": (3, size[0], size[-1]), **facts}
    return model
