"""The models and inputs that a command works on, each made when it is first needed."""

from __future__ import annotations

import argparse
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import ExtractionError
from ..saving.checkpoints import Checkpoint, read_checkpoint, restore
from ..saving.nncf_models import compress
from ..support.inputs import Spec, sample
from ..support.models import clone
from ..support.trees import map_tensors
from . import hugging_face
from .datasets import Batches, as_inputs
from .devices import resolve_device
from .models import build_model, known_inputs, load_program
from .quantize import quantize


class Job:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, resolve_device(options.device)
        self.has_data = options.data is not None or "dataset" in options.sections
        if options.data is not None and not options.data.exists():
            raise ExtractionError(f"{options.data} does not exist. --data is a folder or a file.")

    @cached_property
    def model(self) -> nn.Module:
        """As it was saved: quantized, if its checkpoint is."""
        return self._restored(self._built, self._checkpoint) if self._checkpoint else self._built

    @cached_property
    def subject(self) -> nn.Module:
        """The model, after any `--quantize`."""
        if not self.options.quantize:
            return self.model
        if self._checkpoint and self._checkpoint.nncf_config:
            raise ExtractionError(
                f"{self._checkpoint.path} is quantized already. Leave out --quantize."
            )
        if self.options.quantize == "int4":
            return compress(self.model, self.example, self.options.group_size)
        if self.has_data:
            for _ in self.batches:  # Meet a corrupt file now, not inside NNCF.
                pass
        else:
            print("Without --data, the quantizers' ranges come from noise.", file=sys.stderr)
        return quantize(
            self.model, self.batches if self.has_data else [self.example], self.options.quantize
        )

    def twins(self) -> tuple[nn.Module, nn.Module]:
        """The float model and the quantized one."""
        command = self.options.command
        if not self.has_data:
            raise ExtractionError(
                f"{command} needs --data: a folder of images or a file of tensors."
            )
        if self._checkpoint and self._checkpoint.nncf_config:
            raise ExtractionError(
                f"{command} needs the float weights as --checkpoint. "
                f"Pass {self._checkpoint.path} as --quantized."
            )
        if self.options.quantized is None and self.options.quantize is None:
            raise ExtractionError(f"{command} needs either --quantize SCHEME or --quantized FILE.")
        return self.model, self.quantized

    @cached_property
    def quantized(self) -> nn.Module:
        """The model of `--quantized`, or else the subject."""
        if (path := self.options.quantized) is None:
            return self.subject
        if self.options.quantize is not None:
            raise ExtractionError("Pass either --quantize SCHEME or --quantized FILE, not both.")
        if path.suffix.lower() == ".pt2":
            return load_program(path, self.device)
        return self._restored(clone(self.model), self._quantized_checkpoint)

    @property
    def group_size(self) -> int | None:
        """Of the quantized model's weights, if they are packed."""
        if self.options.quantized is not None:
            return self._quantized_checkpoint.group_size
        return self.options.group_size if self.options.quantize == "int4" else None

    @cached_property
    def batches(self) -> Batches:
        return self.batches_of(self.options.data)

    def batches_of(self, path: Path | None) -> Batches:
        if path is not None and not path.exists():
            raise ExtractionError(f"{path} does not exist. Data is a folder or a file.")
        options = argparse.Namespace(**vars(self.options) | {"data": path})
        return Batches(
            options, self._built, self._specs[0].shape if self._specs else None, self.device
        )

    @cached_property
    def example(self) -> Any:
        """Noise of the input's shape, or real samples if there are any."""
        if self.has_data:
            count = self._specs[0].shape[0] if self._specs else 1
            for batch in self.batches:
                return map_tensors(batch, lambda x: x[torch.arange(count) % len(x)])
        if not self._specs:
            raise ExtractionError(
                "The model does not know its input. Pass --input-shape 1x3x224x224, or the like."
            )
        noise = tuple(sample(self._specs, self.device))
        return (
            as_inputs(self._built, noise[0])
            if hugging_face.is_pretrained_model(self._built)
            else noise
        )

    @cached_property
    def _specs(self) -> list[Any] | None:
        if self.options.input_shape is None:
            return known_inputs(self._built)
        if hugging_face.is_pretrained_model(self._built):
            return [hugging_face.spec(self._built, self.options.input_shape)]
        floats = (p.dtype for p in self._built.parameters() if p.is_floating_point())
        return [Spec(self.options.input_shape, next(floats, torch.float32))]

    @cached_property
    def _checkpoint(self) -> Checkpoint | None:
        options = self.options
        return options.checkpoint and read_checkpoint(
            options.checkpoint, options.checkpoint_key, options.allow_pickle
        )

    @cached_property
    def _quantized_checkpoint(self) -> Checkpoint:
        return read_checkpoint(self.options.quantized, None, self.options.allow_pickle)

    @cached_property
    def _built(self) -> nn.Module:
        """Before any checkpoint. It is enough to tell the inputs."""
        return build_model(self.options, self.device).to(self.device)

    def _restored(self, model: nn.Module, checkpoint: Checkpoint) -> nn.Module:
        return restore(model, checkpoint, lambda: self.example).to(self.device)
