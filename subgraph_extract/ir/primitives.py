"""The few operations that only this library's graphs contain."""

from typing import Any

import torch
from torch import Tensor

from ..errors import GuardError


def after(value: Tensor, write: Any) -> Tensor:
    """`value`, once `write` has changed its memory. It gives an in-place operation an edge."""
    return value


def guard(value: Any, expected: Any, message: str) -> None:
    """Refuse to go on when a size or a branch is not what the recording saw."""
    if isinstance(value, Tensor):
        holds = (value == value.new_tensor(expected)).all()
        if torch.compiler.is_compiling():
            torch._assert_async(holds, message)
            return
    elif isinstance(value, torch.SymBool):
        holds = bool(value) == expected
    else:
        holds = value == expected
    if not holds:
        raise GuardError(message)


def same_padding(shape: Any, kernel: Any, stride: Any, dilation: Any) -> list[int]:
    """TensorFlow's "same" padding for an input of this shape, in the order that `F.pad` takes."""
    amounts = []
    for axis in range(-1, -len(kernel) - 1, -1):
        reach = (kernel[axis] - 1) * dilation[axis] + 1
        lack = reach - 1 - (shape[axis] - 1) % stride[axis]
        total = (lack + abs(lack)) // 2  # max(lack, 0), without a branch on a symbolic size.
        amounts += [total // 2, total - total // 2]
    return amounts
