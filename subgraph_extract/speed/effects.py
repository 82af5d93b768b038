"""An engine gives tensors, and does nothing else. This finds whether a model does more."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..analysis.noise import with_noise
from ..errors import ExtractionError
from ..extract.extraction import program_of
from ..frontends.subclasses import plain_parts
from ..frontends.untraced import perturb
from ..support.inputs import Arguments, Inputs, as_arguments, form_of
from ..support.memory import ignoring
from ..support.models import clone
from ..support.tolerances import is_identical
from ..support.trees import keyed_leaves, map_tensors, named_tensors, tensors_in
from .watch import held_tensors

_BEYOND_ANY_RANGE = 1000
"""An observer that has seen much data only moves on input that is this much wider."""


def find_effects(module: nn.Module, example: Inputs) -> tuple[Any, str]:
    """What the module gives for its example, and why no engine can stand in for it, if none can.

    It runs a copy, on the example and on input that is far from it.
    """
    twin, arguments = clone(module), as_arguments(example)
    try:
        result, changes_arguments = _run(twin, arguments)
    except Exception as error:
        raise ExtractionError(
            f"The module raised {type(error).__name__} on its example inputs: {error}\n"
            "Pass the tensors that enter it, not those of the whole model."
        ) from error
    if any(x.layout is not torch.strided for x in held_tensors(twin)):
        return result, "it holds a sparse tensor, whose changes would go unnoticed"
    held = [x.clone() for x in _held_beside_parameters(twin)]
    with ignoring(Exception):  # It may refuse such input.
        other = with_noise(map_tensors(arguments, perturb), _BEYOND_ANY_RANGE)
        changes_arguments |= _run(twin, other)[1]
    if changes_arguments:
        return result, "its forward changes its arguments"
    if name := _changed_entry(module, twin):
        return result, f"its forward changes {name!r}"
    if not _are_identical(held, _held_beside_parameters(twin)):
        return result, "its forward keeps values of its input in an attribute"
    if _returns_numbers(module, example, result):
        return result, "it returns Python numbers that depend on its inputs"
    return result, ""


def _run(module: nn.Module, arguments: Arguments) -> tuple[Any, bool]:
    """The result of its own code, and whether that changes its arguments."""
    args, kwargs = used = map_tensors(arguments, Tensor.clone)
    result = module._call_impl(*args, **kwargs)
    has_same_form = form_of(used) == form_of(arguments)
    return result, not (has_same_form and _are_identical(tensors_in(used), tensors_in(arguments)))


def _held_beside_parameters(module: nn.Module) -> list[Tensor]:
    return [x for x in held_tensors(module) if not isinstance(x, nn.Parameter)]


def _changed_entry(before: nn.Module, after: nn.Module) -> str | None:
    old, new = named_tensors(before.state_dict()), named_tensors(after.state_dict())
    changed = (k for k in new if k not in old or not _are_identical([old[k]], [new[k]]))
    return next(changed, None)


def _are_identical(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    left, right = ([part for x in side for part in plain_parts(x)] for side in (first, second))
    return len(left) == len(right) and all(map(is_identical, left, right))


def _returns_numbers(module: nn.Module, example: Inputs, result: Any) -> bool:
    if any(isinstance(x, int | float) for _, x in keyed_leaves(result)):
        with ignoring(ExtractionError):  # No engine will be built then.
            return bool(program_of(module, example).tape.numbers)
    return False
