"""The leaf modules of a symbolic graph, when there is no input to run them on."""

from typing import Any

import torch
from torch import nn

from ..ir.node import Node
from ..support.inputs import Spec
from ..support.models import clone, device_of, is_a, is_builtin
from ..support.trees import map_leaves
from .recorder import Recorder


def call(module: Any, path: str, args: Any, kwargs: Any, recorder: Recorder) -> Any:
    """Record a module that matching must see into on a small input. Keep any other whole."""
    shape = _small_shape(module) if len(args) == 1 and not kwargs else None
    with recorder.paused():
        args, kwargs = map_leaves((args, kwargs), recorder.node_of)
        if shape is None:
            return _keep_whole(module, path, args, kwargs, recorder)
        floats = (t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point())
        x = Spec(shape, next(floats, torch.empty(0)).dtype).sample(device_of(module))
        recorder.bind(x, recorder.builder.current(args[0]))
    return recorder.activations(module(x))[0]


def _keep_whole(module: nn.Module, path: str, args: Any, kwargs: Any, recorder: Recorder) -> Node:
    builder = recorder.builder
    inputs = recorder.activations((args, kwargs))
    scope = builder.enter(path, is_builtin(type(module)))
    node = builder.add_unrun(clone(module), args, kwargs)
    scope.inputs, scope.outputs = inputs, [node]
    builder.leave()
    return node


def _small_shape(module: Any) -> tuple[int, ...] | None:
    if type(module).__module__.startswith("torch.ao.nn") and hasattr(module, "zero_point"):
        return None  # A real int8 kernel, which takes a quantized tensor.
    if is_a(module, "_ConvNd"):
        padding = [0] if isinstance(module.padding, str) else module.padding
        size = max(module.kernel_size) * max(module.dilation) + 2 * max(padding) + 1
        return 2, module.in_channels, *[size] * len(module.kernel_size)
    if hasattr(module, "small_input_shape"):  # A block that folding put in.
        return module.small_input_shape()
    if isinstance(module, nn.Linear):
        return 2, module.in_features
    if is_a(module, "_BatchNorm"):
        spatial = 2 * is_a(module, "BatchNorm2d") + 3 * is_a(module, "BatchNorm3d")
        return 2, module.num_features, *[2] * spatial
    if type(module).__module__ == "torch.nn.modules.padding":
        return 2, 1, *[2 * max(map(abs, module.padding)) + 1] * (len(module.padding) // 2)
    per_tensor = is_a(module, "FakeQuantizeBase") and not getattr(module, "is_per_channel", True)
    if per_tensor or type(module) in (nn.Identity, nn.ReLU) or is_a(module, "ObserverBase"):
        return 2, 2
    if is_a(module, "_DropoutNd"):
        return (2,) * (5 if isinstance(module, nn.Dropout3d) else 3 + is_a(module, "Dropout2d"))
    return None
