"""`save` and `load`, for any model that the other calls return."""

from __future__ import annotations

from pathlib import Path

from torch import nn

from ..support.files import PathLike
from ..support.inputs import Inputs, Model
from ..support.models import clone, device_of
from ..support.state import grad_mode, keep_rng, under
from .checkpoints import read_checkpoint, restore, write_checkpoint
from .extraction import source_of


@under(grad_mode(False), keep_rng)
def save(model: Model, path: PathLike, *, example_inputs: Inputs = None) -> None:
    """As safetensors, whatever the name. It needs `example_inputs` only for a model that is not
    NNCF's or exported, and that none of our calls returned.
    """
    write_checkpoint(source_of(model), Path(path), example=example_inputs, pickled=False)


@under(grad_mode(False), keep_rng)
def load(float_model: Model, path: PathLike, *, example_inputs: Inputs = None) -> nn.Module:
    """The model that was saved, on the float model's device. That gives only the architecture.

    `example_inputs` are only for a model that takes objects of your own or refuses made-up
    values, and for the packed weights that the command line's `int4` writes.
    """
    architecture = source_of(float_model)
    checkpoint = read_checkpoint(Path(path), None, allow_pickle=False, quiet=True)
    model = restore(clone(architecture), checkpoint, lambda: example_inputs)
    device = device_of(architecture)
    return (model.to(device) if device else model).eval()
