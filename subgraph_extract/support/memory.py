"""Running out of memory is an error of its own, which no fallback may take for something else."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch

from ..errors import ExtractionError, first_line

P = ParamSpec("P")
T = TypeVar("T")

_SIGNS = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
"""In the plain `RuntimeError`s of the CUDA driver, the CPU's allocator, cuBLAS and cuDNN."""


class OutOfMemory(ExtractionError, torch.OutOfMemoryError):
    """It says what to lower."""


def raise_if_out_of_memory(error: BaseException) -> None:
    if _shortage(error):
        raise error


@contextlib.contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, but for a lack of memory."""
    try:
        yield
    except kinds as error:
        raise_if_out_of_memory(error)


def on_out_of_memory(lower: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For public calls: `lower` is what the user can make smaller."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def advised(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if (cause := _shortage(error)) is None:
                    raise
                raise OutOfMemory(
                    f"{function.__name__} ran out of memory. Lower {lower}, or use a device with "
                    f"more. The allocator said: {first_line(cause)}"
                ) from cause

        return advised

    return decorate


def _shortage(error: BaseException | None) -> BaseException | None:
    """The allocator's own error, which others may have wrapped."""
    while error is not None:
        if not isinstance(error, ExtractionError):
            says_so = isinstance(error, RuntimeError) and any(x in str(error) for x in _SIGNS)
            if says_so or isinstance(error, torch.OutOfMemoryError | MemoryError):
                return error
        error = error.__cause__
    return None
