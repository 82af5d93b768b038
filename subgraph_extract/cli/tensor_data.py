"""A file of tensors as a dataset."""

import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import StackDataset, TensorDataset

from ..errors import ExtractionError, quoted
from ..extract.tensor_files import read_tensors
from .hugging_face import ImageProcessor, is_text_encoder
from .images import MEAN, STD, normalised
from .models import image_channels, preprocessing

_FIRST_INPUT = ("input_ids", "pixel_values", "inputs", "input", "images", "x", "data")
_LABELS = ("labels", "label", "targets", "target", "y")


def tensor_dataset(model: nn.Module, shape: tuple[int, ...] | None, /, path: str | Path) -> Any:
    """Of every input in the file, without its labels. Several inputs go by name."""
    content = _content(path := Path(path))
    find = _by_name if isinstance(content, Mapping) else _by_position
    (name, first), *others = find(content, model, path).items()
    inputs: Any = {name: _as_input(_samples(_parts(first, path), model, shape), model, shape)}
    if not others:
        return TensorDataset(inputs[name])
    for other, value in others:
        parts = _parts(value, path)
        are_samples = len(parts) == len(inputs[name]) > 1
        inputs[other] = _in_float32(torch.stack(parts) if are_samples else torch.cat(parts))
        if len(inputs[other]) != len(inputs[name]):
            raise ExtractionError(
                f"{path} has {len(inputs[name])} samples of {name!r}, "
                f"and {len(inputs[other])} of {other!r}."
            )
    return StackDataset(**inputs)


def labels_in(path: Path) -> Tensor:
    """Under a name such as "labels", or as the second of two tensors."""
    if isinstance(content := _content(path), Mapping):
        found = [content[key] for key in _LABELS if key in content]
    else:
        found = list(content[1:]) if isinstance(content, list | tuple) and len(content) == 2 else []
    if not found:
        raise ExtractionError(
            f"--max-drop needs labels, and {path} has none. Save them as 'labels'."
        )
    return torch.as_tensor(found[0])


def _content(path: Path) -> Any:
    remedy = "Data must be plain tensors: save it as torch.save(samples, path)."
    is_numpy = path.suffix.lower() in (".npy", ".npz")
    return np.load(path) if is_numpy else read_tensors(path, remedy=remedy)


def _parameters(model: nn.Module) -> dict[str, bool]:
    """The names of the model's inputs, and whether it needs each."""
    found = inspect.signature(model.forward).parameters.values()
    named = [x for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    return {x.name: x.default is x.empty for x in named} or {"inputs": True}


def _by_name(content: Mapping[str, Any], model: nn.Module, path: Path) -> dict[str, Any]:
    parameters = _parameters(model)
    first = getattr(model, "main_input_name", next(iter(parameters)))
    keys = [key for key in content if parameters.get(key) or key not in _LABELS] or list(content)
    known = [key for key in (first, *_FIRST_INPUT) if key in keys] or keys
    if not known or (known is keys and len(keys) > 1):
        raise ExtractionError(f"{path} holds {quoted(keys[:8])}. Name the model's input {first!r}.")
    rest = [key for key in keys if key != known[0]]
    inputs = {first: content[known[0]]} | {key: content[key] for key in rest if key in parameters}
    unknown = [k for k in rest if k not in inputs and isinstance(content[k], Tensor | np.ndarray)]
    if unknown and (unused := [name for name in parameters if name not in inputs]):
        raise ExtractionError(
            f"{path} holds {quoted(unknown[:8])}, and the model's other inputs are "
            f"{quoted(unused[:8])}. Rename what is an input, and leave out what is not."
        )
    return inputs


def _by_position(content: Any, model: nn.Module, path: Path) -> dict[str, Any]:
    """A list holds the inputs that the model needs, an input and its labels, or parts of one."""
    parts, parameters = _parts(content, path), _parameters(model)
    needed = [name for name, is_needed in parameters.items() if is_needed]
    if len(parts) == len(needed):
        return dict(zip(needed, parts, strict=True))
    if is_text_encoder(model) and any(x.dim() == 2 and x.max() <= 1 for x in parts[1:]):
        raise ExtractionError(
            f"{path} seems to hold a mask in a list. Save a dict, such as "
            "{'input_ids': ..., 'attention_mask': ...}."
        )
    labelled = len(parts) == 2 and parts[0].shape[1:] != parts[1].shape[1:]
    return {next(iter(parameters)): parts[:1] if labelled else parts}


def _parts(content: Any, path: Path) -> list[Tensor]:
    parts = content if isinstance(content, list | tuple) else [content]
    parts = [torch.from_numpy(part) if isinstance(part, np.ndarray) else part for part in parts]
    if not parts or not all(isinstance(part, Tensor) and part.dim() for part in parts):
        raise ExtractionError(f"{path} must hold a tensor with samples along its first axis.")
    return parts


def _samples(parts: list[Tensor], model: nn.Module, shape: tuple[int, ...] | None) -> Tensor:
    """A list holds batches, or else samples, which have one axis less than the model takes."""
    rank = len(shape) if shape else image_channels(model) and 4
    if len({part.shape[1:] for part in parts}) > 1:
        raise ExtractionError("The tensors of the data differ in shape. Give them all one size.")
    are_samples = rank and parts[0].dim() == rank - 1
    return torch.stack(parts) if are_samples else torch.cat(parts) if parts[1:] else parts[0]


def _as_input(samples: Tensor, model: nn.Module, shape: tuple[int, ...] | None) -> Tensor:
    """Images with their channels last, or in bytes, become what the model takes."""
    channels = shape[1] if shape and len(shape) == 4 else image_channels(model)
    if channels and samples.dim() == 4:
        if samples.shape[1] != channels and samples.shape[3] == channels:
            print("The data has its channels last, and is transposed.", file=sys.stderr)
            samples = samples.permute(0, 3, 1, 2).contiguous()
        if samples.dtype == torch.uint8:
            print("The data is in bytes, and is normalised as images are.", file=sys.stderr)
            if process := ImageProcessor.of(model):
                return process(samples.unbind(), keep_size=True)["pixel_values"]
            facts = preprocessing(model)
            return normalised(samples, facts.get("mean", MEAN), facts.get("std", STD))
    return _in_float32(samples)


def _in_float32(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x
