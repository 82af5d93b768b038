"""The models and inputs that a command works on, each made when it is first needed."""

import argparse
import os
import re
import sys
from collections import deque
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..deploy import runtimes
from ..errors import ExtractionError, GuardError, first_line
from ..extract.checkpoints import Checkpoint, read_checkpoint, restore
from ..extract.extraction import program_of
from ..extract.nncf_models import compress
from ..extract.region import Region
from ..ir.cut import tests_batch
from ..ir.program import Program
from ..ir.selection import select
from ..optimize.calibrate import calibrate
from ..report import text_of
from ..support.data import inputs_for
from ..support.inputs import Spec, sample
from ..support.memory import raise_if_out_of_memory
from ..support.models import clone
from ..support.trees import map_tensors, tensors_in
from . import hugging_face
from .datasets import Batches, as_inputs
from .models import build_model, known_inputs
from .programs import load_program
from .quantize import quantize, quantize_for_runtimes


class Job:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, resolve_device(options.device)

    def runtime(self) -> str:
        """Its name. One for the CPU must be installed."""
        runtime = runtimes.named(self.options.runtime or "onnxruntime")
        if runtime.session.device == "cpu":
            runtime.session.imported()
        return runtime.name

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
        if self.options.quantize == "int8" and getattr(self.options, "runtime", None):
            return self.quantized_for_its_runtime()
        if self.options.has_data:
            self.check_data()
        else:
            print("Without --data, the quantizers' ranges come from noise.", file=sys.stderr)
        data = self.batches if self.options.has_data else [self.example]
        if self.options.command == "retarget":
            wide = quantize_for_runtimes(self.model, data, self.options.quantize)
            return calibrate(self.model, wide, data, steps=["ranges"], progress=False)
        return quantize(self.model, data, self.options.quantize)

    def quantized_for_its_runtime(self, weight_bits: int = 8) -> Any:
        from ..optimize.quantize import quantize as ours

        target: Any = {"runtime": self.runtime(), "processor": self.options.processor}
        self.check_data()
        return ours(
            self.model, self.batches, weight_bits=weight_bits, progress=os.isatty(2), **target
        )

    def check_data(self) -> None:
        """Meet a corrupt file or a wrong shape now, and not in the middle of the work."""
        for path in filter(None, [getattr(self.options, "validation_data", None)]):
            deque(self.batches_of(path), 0)
        deque(chain(self.batches, [self.example]), 0)

    def twins(self) -> tuple[nn.Module, nn.Module]:
        """The float model and the quantized one."""
        self.check_twins()
        return self.model, self.quantized

    def check_twins(self) -> None:
        command = self.options.command
        if not self.options.has_data:
            raise ExtractionError(
                f"{command} needs --data: a folder of images or a file of tensors."
            )
        if self._checkpoint and self._checkpoint.nncf_config:
            raise ExtractionError(
                f"{command} needs the float weights as --checkpoint. "
                f"Pass {self._checkpoint.path} as --quantized."
            )
        if (self.options.quantized is None) == (self.options.quantize is None):
            raise ExtractionError(
                f"{command} needs either --quantize SCHEME or --quantized FILE, not both."
            )

    @cached_property
    def quantized(self) -> nn.Module:
        """The model of `--quantized`, or else the subject."""
        if (path := self.options.quantized) is None:
            return self.subject
        if self.options.quantize is not None:
            raise ExtractionError("Pass either --quantize SCHEME or --quantized FILE, not both.")
        if path.suffix.lower() == ".pt2":
            return load_program(path, self.device, self.options.allow_pickle)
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
        size = self.options.batch_size or self._example_size
        return self._read(path, size if self._keeps_its_batch else None)

    def _read(self, path: Path | None, exactly: int | None = None) -> Batches:
        options = argparse.Namespace(**vars(self.options) | {"data": path})
        shape = self._specs[0].shape if self._specs else None
        return Batches(options, self._built, shape, self.device, exactly)

    @cached_property
    def _keeps_its_batch(self) -> bool:
        """Whether a graph is to be made that will hold only for the batch it was recorded on."""
        is_ours = self.options.quantize == "int8" and getattr(self.options, "runtime", None)
        if self.options.command not in ("quantize", "retarget", "ship") and not is_ours:
            return False
        cut = select(self.recorded, [""], [""]).cuts()[0]
        if not tests_batch(cut.guards) and not any(0 in fixed for fixed in cut.sizes.values()):
            return False
        try:
            Region(cut)(*inputs_for(self._built, self._first(self._example_size + 1)))
        except GuardError:
            return True
        return False

    @property
    def _example_size(self) -> int:
        return self._specs[0].shape[0] if self._specs else 1

    def _first(self, count: int) -> Any:
        for batch in self._read(self.options.data):
            return map_tensors(batch, lambda x: x[torch.arange(count) % len(x)])
        raise ExtractionError("The dataset is empty.")

    @cached_property
    def example(self) -> Any:
        """Noise of the input's shape, or real samples if there are any."""
        if self.options.has_data:
            asked, _ = self.options.batch_size, self.recorded
            return self._first(asked if asked and self._keeps_its_batch else self._example_size)
        if not self._specs:
            raise ExtractionError(
                "The model does not know its input. Pass --input-shape 1x3x224x224, or the like."
            )
        noise = tuple(sample(self._specs, self.device))
        takes_names = hugging_face.is_pretrained_model(self._built)
        return as_inputs(self._built, noise[0]) if takes_names else noise

    @cached_property
    def dynamic_axes(self) -> dict[int, str]:
        """Of the first input: those asked for, an encoder's length, and where the data varies."""
        shape, asked = tensors_in(self.example)[0].shape, dict(self.options.dynamic_axes or ())
        if any(axis >= len(shape) for axis in asked):
            raise ExtractionError(
                f"--dynamic-axes takes axes below {len(shape)}, the rank of the input."
            )
        shapes = [tensors_in(x)[0].shape for x in self.batches] if self.options.has_data else []
        varied = [n for n in range(1, len(shape)) if any(x[n] != shape[n] for x in shapes)]
        length = {1: "length"} if hugging_face.is_text_encoder(self._built) else {}
        return {axis: f"axis{axis}" for axis in varied} | length | asked

    @cached_property
    def recorded(self) -> Program:
        """The model is tried on its data once, so that a later error is not blamed on it."""
        example = self._first(self._example_size)
        try:
            return program_of(self._built, example)
        except ExtractionError as error:
            raise_if_out_of_memory(error)
            if error.__cause__ is not None:
                x = tensors_in(example)[0]
                raise ExtractionError(
                    f"The data does not fit the model. Its samples are {x.dtype} of shape "
                    f"{text_of(tuple(x.shape[1:]))}, and on those the model raised: "
                    f"{first_line(error.__cause__)}"
                ) from error
            raise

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


def resolve_device(name: str) -> torch.device:
    """Under `torchrun`, "cuda" and "auto" are the GPU of the local rank."""
    count, name = torch.cuda.device_count(), name.strip().lower()
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cuda|(?:cuda:)?([0-9]{1,3})", name)):
        raise ExtractionError(f"No device {name!r}. Say cpu, cuda, cuda:1, 0 or auto.")
    index = int(match[1] or os.environ.get("LOCAL_RANK", 0))
    if index >= count:
        raise ExtractionError(
            f"The device {name!r} needs CUDA, and torch sees {count or 'no'} GPU here. "
            "Use --device cpu or --device auto."
        )
    return torch.device("cuda", index)
