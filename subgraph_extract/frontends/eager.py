"""The front end for any module: records one run."""

from typing import Any

from torch import Tensor, nn

from ..ir.node import Tape
from ..support.inputs import Arguments
from ..support.models import device_of, unwrap
from ..support.trees import map_tensors, named_tensors
from . import sandbox
from .recorder import Recorder


def record(
    model: nn.Module,
    arguments: Arguments,
    recorder: Recorder,
    conditions: sandbox.Conditions | None = None,
) -> Tape:
    def body(box: sandbox.Sandbox) -> Any:
        box.admit(model)
        args, kwargs = feed(model, arguments, box)
        return model(*args, **kwargs)

    tape = sandbox.run(recorder, body, conditions)
    named = sandbox.named_arguments(unwrap(model), *arguments)
    tape.calls[""].input_names = list(named_tensors(named))
    return tape


def feed(model: nn.Module, arguments: Arguments, box: sandbox.Sandbox) -> Arguments:
    """Copies of the inputs on the model's device, which the model is free to overwrite."""

    def add(tensor: Tensor) -> Tensor:
        tensor = tensor.detach().to(device, copy=True)
        if box.conditions.requires_grad and tensor.is_floating_point():
            tensor = tensor.requires_grad_().clone()
        box.recorder.add_input(tensor)
        return tensor

    with box.recorder.paused():
        device = device_of(model)
        box.snapshot.take(arguments)
        return map_tensors(arguments, add)
