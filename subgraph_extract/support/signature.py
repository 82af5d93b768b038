"""Takes a model's arguments, by position or by name, and gives the tensors that its tape takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ExtractionError, GuardError
from .inputs import Arguments, portable_specs, sample
from .trees import Keys, keyed_leaves, map_tensors


class Signature(NamedTuple):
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
