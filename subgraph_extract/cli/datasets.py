"""Turns `--data`, or a config's dataset and dataloader, into batches."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from ..errors import ExtractionError, quoted
from ..report import text_of
from ..saving.tensor_files import read_tensors
from ..support import ranks
from ..support.trees import map_tensors, tensors_in
from . import hugging_face
from .config import construct, locate, split
from .images import MEAN, STD, ImageFolder, normalised
from .models import image_channels, preprocessing

_SAMPLES, _BATCH = 128, 8
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens")
_INPUT_KEYS = ("input_ids", "pixel_values", "inputs", "input", "images", "x", "data")


class Batches:
    """Can be gone through many times. An item that is (input, label) gives its input."""

    def __init__(
        self,
        options: argparse.Namespace,
        model: nn.Module,
        shape: tuple[int, ...] | None,
        device: torch.device,
    ) -> None:
        self.model, self.device, self.limit = model, device, options.samples or _SAMPLES
        self.dataset = _dataset(options, model, shape)
        self.asked = None if _is_text(options.data) else options.input_shape
        if hasattr(self.dataset, "__getitem__") and hasattr(self.dataset, "__len__"):
            size = len(self.dataset)
            if not size:
                raise ExtractionError("The dataset is empty.")
            count = min(size, self.limit)
            self.dataset = Subset(self.dataset, [size * i // count for i in range(count)])
        kind, self.arguments = split(
            "dataloader", options.sections.get("dataloader", {}), "DataLoader"
        )
        usual = shape[0] if shape and isinstance(model, torch.fx.GraphModule) else _BATCH
        self.loader = DataLoader if kind == "DataLoader" else locate(kind)
        batch = str(options.batch_size or self.arguments.get("batch_size", usual))
        if not batch.isdecimal() or not int(batch):
            raise ExtractionError(f"The dataloader's batch_size must be 1 or more, not {batch}.")
        self.arguments["batch_size"] = int(batch)

    def __iter__(self) -> Iterator[Any]:
        return self._from(self.dataset)

    def __len__(self) -> int:
        size = len(self.dataset) if isinstance(self.dataset, Subset) else self.limit
        return math.ceil(size / self.arguments["batch_size"])

    def share(self) -> Iterator[Any]:
        """This rank's batches. It loads no others, unless there are too few to go round."""
        if not isinstance(self.dataset, Subset) or len(self) < ranks.size():
            return iter(self)
        batch = self.arguments["batch_size"]
        mine = [i for i in range(len(self.dataset)) if i // batch % ranks.size() == ranks.rank()]
        return self._from(Subset(self.dataset, mine))

    def _check(self, number: int, tensors: list[Tensor]) -> None:
        for x in tensors[:1]:
            if not x.isfinite().all():
                raise ExtractionError(
                    f"Batch {number} of the data holds NaN or infinity. Remove or repair it."
                )
            if self.asked and x.shape[1:] != self.asked[1:]:
                raise ExtractionError(
                    f"The data's samples are {text_of(tuple(x.shape[1:]))}, and --input-shape says "
                    f"{text_of(self.asked[1:])}. Resize the data, or leave the flag out."
                )

    def _from(self, dataset: Any) -> Iterator[Any]:
        loader = construct("the dataloader", self.loader, {"dataset": dataset, **self.arguments})
        try:
            for number, batch in zip(range(len(self)), loader, strict=False):
                batch = batch[0] if isinstance(batch, list | tuple) else batch
                self._check(number, tensors_in(batch))
                yield as_inputs(self.model, map_tensors(batch, lambda x: x.to(self.device)))
        except Exception as error:  # From a worker, its message has a traceback in front.
            last = str(error).strip().rpartition("\n")[2].rpartition("ExtractionError: ")[2]
            ours = isinstance(error, ExtractionError)
            raise ExtractionError(
                last if ours else f"Loading the data raised {type(error).__name__}: {last}"
            ) from error


def as_inputs(model: nn.Module, batch: Any) -> Any:
    """Models of the transformers library take theirs by name."""
    if isinstance(batch, Tensor) and hugging_face.is_pretrained_model(model):
        return hugging_face.as_inputs(model, batch)
    return batch


def _is_text(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in _TEXT_SUFFIXES and not path.is_dir()


def _dataset(options: argparse.Namespace, model: nn.Module, shape: tuple[int, ...] | None) -> Any:
    if _is_text(options.data):
        if getattr(model, "main_input_name", None) != "input_ids":
            raise ExtractionError(
                f"{options.data} is text, which is for hf: models that take tokens."
            )
        length, count = shape[-1] if shape else hugging_face.TOKENS, options.samples or _SAMPLES
        return TensorDataset(hugging_face.token_runs(model, options.data, length, count))
    if options.data is None:
        kind, arguments = split("dataset", options.sections["dataset"])
    else:
        kind, arguments = (
            ("images", {"root": options.data})
            if options.data.is_dir()
            else ("tensors", {"path": options.data})
        )
    if kind == "images":
        arguments = preprocessing(model) | arguments
        if shape is None and "shape" not in arguments:
            raise ExtractionError(
                "The model does not know its input. Pass --input-shape 1x3x224x224, or the like."
            )
        arguments["shape"] = arguments.get("shape") or (shape or ())[1:]
        return construct(kind, ImageFolder, arguments)
    if kind == "tensors":
        return TensorDataset(
            _as_input(_samples(construct(kind, _tensors, arguments), model, shape), model, shape)
        )
    return construct(kind, locate(kind), arguments)


def _as_input(samples: Tensor, model: nn.Module, shape: tuple[int, ...] | None) -> Tensor:
    """Images with their channels last, or in bytes, become what the model takes."""
    channels = shape[1] if shape and len(shape) == 4 else image_channels(model)
    if channels and samples.dim() == 4:
        if samples.shape[1] != channels and samples.shape[3] == channels:
            print("The data has its channels last, and is transposed.", file=sys.stderr)
            samples = samples.permute(0, 3, 1, 2).contiguous()
        if samples.dtype == torch.uint8:
            print("The data is in bytes, and is normalised as images are.", file=sys.stderr)
            facts = preprocessing(model)
            return normalised(samples, facts.get("mean", MEAN), facts.get("std", STD))
    return samples.float() if samples.is_floating_point() else samples


def _samples(parts: list[Tensor], model: nn.Module, shape: tuple[int, ...] | None) -> Tensor:
    """A list holds batches, or else samples, which have one axis less than the model takes."""
    rank = len(shape) if shape else image_channels(model) and 4
    if len({part.shape[1:] for part in parts}) > 1:
        raise ExtractionError("The tensors of the data differ in shape. Give them all one size.")
    are_samples = rank and parts[0].dim() == rank - 1
    return torch.stack(parts) if are_samples else torch.cat(parts) if parts[1:] else parts[0]


def _tensors(path: str | Path) -> list[Tensor]:
    """A file's tensor, or those of its list, without labels."""
    is_numpy = (path := Path(path)).suffix.lower() in (".npy", ".npz")
    remedy = "Data must be plain tensors: save it as torch.save(samples, path)."
    content = np.load(path) if is_numpy else read_tensors(path, remedy=remedy)
    if isinstance(content, Mapping):
        keys = [key for key in _INPUT_KEYS if key in content][:1] or list(content)
        if len(keys) != 1:
            raise ExtractionError(
                f"{path} holds {quoted(keys[:8])}. Name the model's input 'inputs'."
            )
        content = content[keys[0]]
    parts = content if isinstance(content, list | tuple) else [content]
    parts = [torch.from_numpy(part) if isinstance(part, np.ndarray) else part for part in parts]
    if not parts or not all(isinstance(part, Tensor) and part.dim() for part in parts):
        raise ExtractionError(f"{path} must hold a tensor with samples along its first axis.")
    labelled = len(parts) == 2 and parts[0].shape[1:] != parts[1].shape[1:]
    return parts[:1] if labelled else parts
