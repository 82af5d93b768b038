"""Example inputs: their three forms, and stand-ins for them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..errors import ExtractionError
from .trees import keyed_leaves, leaves, map_tensors, tensors_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Spec:
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def sample(self, device: torch.device | None) -> Tensor:
        if not self.dtype.is_floating_point:
            return torch.zeros(self.shape, dtype=self.dtype, device=device)
        noise = torch.randn(self.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return noise.to(device, self.dtype)


def as_arguments(inputs: Any) -> Arguments:
    """A tensor, a tuple or a dict as positional and keyword arguments."""
    if isinstance(inputs, Mapping):
        arguments: Arguments = (), dict(inputs)
    else:
        arguments = (inputs if isinstance(inputs, tuple) else (inputs,)), {}
    if isinstance(inputs, list) or not tensors_in(arguments):
        raise ExtractionError(
            "Inputs must be a tensor, a tuple of positional arguments or a dict of keyword "
            f"arguments, with a tensor among them; got a {type(inputs).__name__}. "
            "For a model that takes one list, pass `(the_list,)`."
        )
    return arguments


def as_inputs(arguments: Arguments) -> Any:
    """The inverse of `as_arguments`."""
    return arguments[1] or arguments[0]


def specs_of(arguments: Any) -> Any:
    return map_tensors(arguments, lambda x: Spec(tuple(x.shape), x.dtype))


def sample(specs: Any, device: torch.device | None) -> Any:
    return map_tensors(specs, lambda spec: spec.sample(device), Spec)


def portable_specs(arguments: Arguments | None) -> Arguments | None:
    """`None` if they hold objects of the user's, which a block must not depend on."""
    plain = Tensor | bool | int | float | str | None
    if arguments is None or not all(isinstance(x, plain) for x in leaves(arguments)):
        return None
    return specs_of(arguments)


def form_of(inputs: Any) -> str:
    """All about a batch but its tensors' values."""
    return repr([(keys, specs_of(x)) for keys, x in keyed_leaves(inputs)])


Model: TypeAlias = Any
"""An `nn.Module`, an `ExportedProgram` or a `Graph`."""
Inputs: TypeAlias = Any
"""One call's: a tensor, a tuple of positional arguments or a dict of keyword arguments."""
Data: TypeAlias = Any
"""An iterable of batches, or an `nncf.Dataset`."""
