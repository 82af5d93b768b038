"""Turns `--data`, or a config's dataset and dataloader, into batches."""

import argparse
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from ..errors import ExtractionError
from ..report import text_of
from ..support import ranks
from ..support.trees import map_tensors, tensors_in
from . import hugging_face
from .config import construct, locate, split
from .images import ImageFolder, ProcessedImages, classes_of
from .models import image_channels, preprocessing
from .tensor_data import labels_in, tensor_dataset
from .text import Lines, is_text, token_runs

_SAMPLES, _BATCH = 128, 8
_SAMPLES_TO_SHIP = 2048
"""Most of them only judge, which is cheap."""


class Batches:
    """Can be gone through many times. An item that is (input, label) gives its input."""

    def __init__(
        self,
        options: argparse.Namespace,
        model: nn.Module,
        shape: tuple[int, ...] | None,
        device: torch.device,
        exactly: int | None = None,
    ) -> None:
        """With `exactly`, every batch has that many samples, and what is left over is not used."""
        self.model, self.device, self.limit = model, device, _limit(options)
        self.dataset = self._whole = _dataset(options, model, shape)
        self._path = options.data
        self.asked = None if is_text(options.data) else options.input_shape
        own = isinstance(self.dataset, Lines | ProcessedImages)
        collating = {"collate_fn": self.dataset.collate} if own else {}
        if hasattr(self.dataset, "__getitem__") and hasattr(self.dataset, "__len__"):
            size = len(self.dataset)
            if not size:
                raise ExtractionError("The dataset is empty.")
            count = min(size, self.limit)
            count -= count % exactly if exactly and count > exactly else 0
            self.dataset = Subset(self.dataset, [size * i // count for i in range(count)])
        kind, self.arguments = split(
            "dataloader", options.sections.get("dataloader", {}), "DataLoader"
        )
        usual = shape[0] if shape and isinstance(model, torch.fx.GraphModule) else _BATCH
        self.loader = DataLoader if kind == "DataLoader" else locate(kind)
        batch = str(exactly or options.batch_size or self.arguments.get("batch_size", usual))
        if not batch.isdecimal() or not int(batch):
            raise ExtractionError(f"The dataloader's batch_size must be 1 or more, not {batch}.")
        self.arguments = collating | self.arguments | {"batch_size": int(batch)}

    def __iter__(self) -> Iterator[Any]:
        return self._from(self.dataset)

    def __len__(self) -> int:
        size = len(self.dataset) if isinstance(self.dataset, Subset) else self.limit
        return math.ceil(size / self.arguments["batch_size"])

    def labelled(self) -> Iterator[tuple[Any, Any]]:
        """Each batch with its classes: by their folders, from their file, or as a dataset gives."""
        labels = None
        if isinstance(self._whole, ImageFolder | ProcessedImages):
            labels = classes_of(self._whole.paths)
        elif self._path is not None and not is_text(self._path):
            labels = labels_in(self._path)
        if labels is None:
            return self._from(self.dataset, with_labels=True)
        if len(labels) != len(self._whole) or self.arguments.get("shuffle"):
            raise ExtractionError("--max-drop needs one label for each sample, and no shuffling.")
        parts = labels[self.dataset.indices].split(self.arguments["batch_size"])
        return zip(self, parts, strict=False)

    def share(self) -> Iterator[Any]:
        """This rank's batches. It loads no others, unless there are too few to go round."""
        if not isinstance(self.dataset, Subset) or len(self) < ranks.size():
            return iter(self)
        batch = self.arguments["batch_size"]
        mine = [i for i in range(len(self.dataset)) if i // batch % ranks.size() == ranks.rank()]
        return self._from(Subset(self.dataset, mine))

    def _check(self, number: int, tensors: list[Tensor]) -> None:
        for x in tensors[:1]:
            if not x.isfinite().all() or any(other.isnan().any() for other in tensors[1:]):
                raise ExtractionError(
                    f"Batch {number} of the data holds NaN or infinity. Remove or repair it."
                )
            if self.asked and x.shape[1:] != self.asked[1:]:
                raise ExtractionError(
                    f"The data's samples are {text_of(tuple(x.shape[1:]))}, and --input-shape says "
                    f"{text_of(self.asked[1:])}. Resize the data, or leave the flag out."
                )

    def _from(self, dataset: Any, with_labels: bool = False) -> Iterator[Any]:
        loader = construct("the dataloader", self.loader, {"dataset": dataset, **self.arguments})
        try:
            for number, batch in zip(range(len(self)), loader, strict=False):
                batch, *labels = batch if isinstance(batch, list | tuple) else [batch]
                self._check(number, tensors_in(batch))
                inputs = as_inputs(self.model, map_tensors(batch, lambda x: x.to(self.device)))
                yield (inputs, *labels[:1]) if with_labels and labels else inputs
        except Exception as error:  # From a worker, its message has a traceback in front.
            last = str(error).strip().rpartition("\n")[2].rpartition("ExtractionError: ")[2]
            ours = isinstance(error, ExtractionError)
            raise ExtractionError(
                last if ours else f"Loading the data raised {type(error).__name__}: {last}"
            ) from error


def as_inputs(model: nn.Module, batch: Any) -> Any:
    """Models of the transformers library take theirs by name."""
    if isinstance(batch, Tensor | dict) and hugging_face.is_pretrained_model(model):
        return hugging_face.as_inputs(model, batch)
    return batch


def _limit(options: argparse.Namespace) -> int:
    """With --validation-data, that judges, and all of --data would be fitted."""
    judges = options.command == "ship" and options.validation_data in (None, options.data)
    return options.samples or (_SAMPLES_TO_SHIP if judges else _SAMPLES)


def _dataset(options: argparse.Namespace, model: nn.Module, shape: tuple[int, ...] | None) -> Any:
    if is_text(options.data):
        return _text(options, model, shape)
    if options.data is None:
        kind, arguments = split("dataset", options.sections["dataset"])
    elif options.data.is_dir():
        kind, arguments = "images", {"root": options.data}
    else:
        kind, arguments = "tensors", {"path": options.data}
    if kind == "images":
        return _images(arguments, model, shape, is_asked=options.input_shape is not None)
    make = functools.partial(tensor_dataset, model, shape) if kind == "tensors" else locate(kind)
    return construct(kind, make, arguments)


def _text(options: argparse.Namespace, model: nn.Module, shape: tuple[int, ...] | None) -> Any:
    if getattr(model, "main_input_name", None) != "input_ids":
        raise ExtractionError(f"{options.data} is text, which is for hf: models that take tokens.")
    if hugging_face.is_text_encoder(model):
        return Lines(model, options.data, options.input_shape and options.input_shape[-1])
    length, count = shape[-1] if shape else hugging_face.TOKENS, _limit(options)
    return TensorDataset(token_runs(model, options.data, length, count))


def _images(
    arguments: dict[str, Any], model: nn.Module, shape: tuple[int, ...] | None, is_asked: bool
) -> Any:
    """A config that says how to prepare them is obeyed, and else the model's own processor."""
    if arguments.keys() == {"root"} and (process := hugging_face.ImageProcessor.of(model)):
        is_other = shape and is_asked and shape[1:] != (hugging_face.known_shape(model) or ())[1:]
        size = shape[-2:] if shape and is_other else None
        return ProcessedImages(arguments["root"], process, image_channels(model) or 3, size)
    if shape is None and "shape" not in arguments:
        raise ExtractionError(
            "The model does not know its input. Pass --input-shape 1x3x224x224, or the like."
        )
    shaped = {"shape": arguments.get("shape") or (shape or ())[1:]}
    return construct("images", ImageFolder, preprocessing(model) | arguments | shaped)
