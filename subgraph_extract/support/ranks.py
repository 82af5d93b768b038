"""What the steps need of `torch.distributed`. With one process, each call does nothing.

Every exchange starts with `gather`, so that a rank that has failed can answer with its failure.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from ..errors import ExtractionError

T = TypeVar("T")


class _Failure(NamedTuple):
    message: str


class OtherRankError(ExtractionError):
    """All the ranks have heard of this failure."""


def with_progress(items: list[T], title: str, shown: bool, unit: str = "layer") -> Iterable[T]:
    """Only the first rank shows it."""
    return tqdm(items, title, unit=unit) if shown and rank() == 0 else items


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


@contextlib.contextmanager
def together(device: torch.device | None) -> Iterator[None]:
    """If one rank fails in this block, for any reason, all the others raise too."""
    on_gpu = size() > 1 and device is not None and device.type == "cuda"
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():  # NCCL sends from it.
        try:
            yield
            gather(None)
        except Exception as error:
            if not isinstance(error, OtherRankError):
                _exchange(_Failure(f"Rank {rank()} raised {type(error).__name__}: {error}"))
            raise


def gather(value: Any) -> list[Any]:
    """Every rank's value."""
    values = _exchange(value)
    for other in values:
        if isinstance(other, _Failure):
            raise OtherRankError(other.message)
    return values


def joined(items: Iterable[T]) -> list[T]:
    """Those of all ranks, in their order."""
    return [item for each in gather(list(items)) for item in each]


def common(names: Iterable[str]) -> list[str]:
    """Those that every rank has, in the first one's order."""
    first, *others = gather(list(names))
    return [name for name in first if all(name in other for other in others)]


def add_up(*tensors: Tensor) -> None:
    if size() > 1:
        gather(None)
        for tensor in tensors:
            # NCCL reduces only on a GPU, and the other back ends are sure to on the CPU.
            sent = tensor.cuda() if dist.get_backend() == "nccl" else tensor.cpu()
            dist.all_reduce(sent)
            tensor.copy_(sent)


def _exchange(value: Any) -> list[Any]:
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values
