"""The models and inputs that a command works on, each made when it is first needed."""

from __future__ import annotations

import argparse
import sys
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..errors import ExtractionError
from ..support.inputs import Spec, sample
from ..support.models import clone
from ..support.trees import map_tensors
from . import hugging_face
from .checkpoints import Checkpoint, read_checkpoint, restore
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
        model = build_model(self.options, self.device)
        return (restore(model, self._checkpoint) if self._checkpoint else model).to(self.device)

    @cached_property
    def subject(self) -> nn.Module:
        """The model, after any `--quantize`."""
        if not self.options.quantize:
            return self.model
        if self._checkpoint and self._checkpoint.nncf_config:
            raise ExtractionError(
                f"{self._checkpoint.path} is quantized already. Leave out --quantize."
            )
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
        path, command = self.options.quantized, self.options.command
        if not self.has_data:
            raise ExtractionError(
                f"{command} needs --data: a folder of images or a file of tensors."
            )
        if self._checkpoint and self._checkpoint.nncf_config:
            raise ExtractionError(
                f"{command} needs the float weights as --checkpoint. "
                f"Pass {self._checkpoint.path} as --quantized."
            )
        if (path is None) == (self.options.quantize is None):
            raise ExtractionError(
                f"{command} needs either --quantize int8|w4a8 or --quantized FILE."
            )
        if path is None:
            return self.model, self.subject
        if path.suffix.lower() == ".pt2":
            return self.model, load_program(path, self.device)
        checkpoint = read_checkpoint(path, None, self.options.allow_pickle)
        return self.model, restore(clone(self.model), checkpoint).to(self.device)

    @cached_property
    def batches(self) -> Batches:
        shape = self._specs[0].shape if self._specs else None
        return Batches(self.options, self.model, shape, self.device)

    @cached_property
    def example(self) -> Any:
        """SQNRMeter of the input's shape, or real samples if there are any."""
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
            as_inputs(self.model, noise[0])
            if hugging_face.is_pretrained_model(self.model)
            else noise
        )

    @cached_property
    def _specs(self) -> list[Any] | None:
        if self.options.input_shape is None:
            return known_inputs(self.model)
        if hugging_face.is_pretrained_model(self.model):
            return [hugging_face.spec(self.model, self.options.input_shape)]
        floats = (p.dtype for p in self.model.parameters() if p.is_floating_point())
        return [Spec(self.options.input_shape, next(floats, torch.float32))]

    @cached_property
    def _checkpoint(self) -> Checkpoint | None:
        options = self.options
        return options.checkpoint and read_checkpoint(
            options.checkpoint, options.checkpoint_key, options.allow_pickle
        )
