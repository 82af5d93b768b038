"""Keeps inputs and activations: in memory up to a budget, and then on disk."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, Self

import torch

from ..errors import ExtractionError
from .files import write_whole
from .trees import tensors_in


class Store:
    def __init__(self, budget: int) -> None:
        self._free, self._numbers = budget, itertools.count()
        self._held: dict[Hashable, tuple[Any, int]] = {}
        self._files: dict[Hashable, Path] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._held.clear()
        if "_folder" in vars(self):
            self._folder.cleanup()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held or key in self._files

    @contextlib.contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        """Leaves this much of the budget to something else. What is put meanwhile is dropped."""
        before, self._free = {*self._held, *self._files}, self._free - size
        yield
        self._free += size
        for key in {*self._held, *self._files} - before:
            self.drop(key)

    def put(self, key: Hashable, value: Any) -> None:
        self.drop(key)
        storages = (tensor.untyped_storage() for tensor in tensors_in(value))
        if (size := sum({x.data_ptr(): x.nbytes() for x in storages}.values())) <= self._free:
            self._held[key], self._free = (value, size), self._free - size
            return
        self._files[key] = Path(self._folder.name, str(next(self._numbers)))
        try:
            write_whole(self._files[key], lambda file: torch.save(value, file))
        except ExtractionError as error:
            raise ExtractionError(
                f"Activations do not fit in {tempfile.gettempdir()}: {error.__cause__}. "
                "Point TMPDIR at a larger disk, raise memory_budget, or pass less data."
            ) from error

    def peek(self, key: Hashable) -> Any:
        if key in self._held:
            return self._held[key][0]
        return torch.load(self._files[key], weights_only=False)  # It is our own.

    def drop(self, key: Hashable) -> None:
        self._free += self._held.pop(key, (None, 0))[1]
        if key in self._files:
            self._files.pop(key).unlink()

    @functools.cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="subgraph-extract-")
