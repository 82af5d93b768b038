"""The front end for any module: records one run."""

from __future__ import annotations

from torch import Tensor, nn

from ..graph.node import Tape
from ..support.inputs import Arguments
from ..support.models import device_of
from ..support.trees import map_tensors
from .recorder import Recorder
from .sandbox import Sandbox


def record(model: nn.Module, arguments: Arguments, recorder: Recorder) -> Tape:
    with Sandbox(recorder) as sandbox:
        sandbox.admit(model)
        args, kwargs = feed(model, arguments, recorder)
        return sandbox.finish(model(*args, **kwargs))


def feed(model: nn.Module, arguments: Arguments, recorder: Recorder) -> Arguments:
    """Copies of the inputs on the model's device, which the model is free to overwrite."""

    def add(tensor: Tensor) -> Tensor:
        tensor = tensor.detach().to(device, copy=True)
        recorder.add_input(tensor)
        return tensor

    with recorder.paused():
        device = device_of(model)
        return map_tensors(arguments, add)
