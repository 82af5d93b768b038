"""Example inputs: their three forms, stand-ins for them, and how a tape takes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..errors import ExtractionError, GuardError
from .trees import Keys, keyed_leaves, leaves, map_tensors, tensors_in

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


class Signature(NamedTuple):
    """Takes a model's arguments, by position or by name, and gives its tape's tensors."""

    names: list[str]
    """Of the positional arguments."""
    keys: list[Keys]
    """Where each of the tape's inputs is among the arguments."""
    flags: dict[Keys, str]
    """All that is in the arguments, as text. A tensor is empty."""
    specs: Arguments | None = None

    @staticmethod
    def of(names: list[str], arguments: Arguments, inputs: list[Tensor]) -> Signature:
        given = _leaves(names, *arguments)
        keys = [[key for key, x in given.items() if x is tensor] for tensor in inputs]
        # One tensor may be given twice.
        picked = [found[sum(x is inputs[n] for x in inputs[:n])] for n, found in enumerate(keys)]
        return Signature(names, picked, _flags(given), portable_specs(arguments))

    def tensors(self, args: Any, kwargs: Any) -> list[Tensor]:
        given = _leaves(self.names, args, kwargs)
        if _flags(given) != self.flags:
            raise GuardError(
                "The model was recorded with other arguments than these. Make it again, from "
                "inputs like them."
            )
        return [given[key] for key in self.keys]

    def example(self, device: torch.device | None) -> Arguments:
        if self.specs is None:
            raise ExtractionError("The model takes objects of your own: pass example_inputs.")
        return example_of(self.specs, device)


def example_of(specs: Arguments, device: torch.device | None) -> Arguments:
    """Noise. Integers are ones, so that a mask hides nothing."""
    return map_tensors(
        sample(specs, device), lambda x: x if x.is_floating_point() else torch.ones_like(x)
    )


def _leaves(names: list[str], args: Any, kwargs: Any) -> dict[Keys, Any]:
    keys = [*names, *range(len(names), len(args))]
    return dict(keyed_leaves(dict(zip(keys, args, strict=False)) | kwargs))


def _flags(given: dict[Keys, Any]) -> dict[Keys, str]:
    return {key: "" if isinstance(x, Tensor) else repr(x) for key, x in given.items()}
