"""Keeps each batch's activations between layers: in memory up to a budget, then on disk."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Self

import torch

from ..errors import ExtractionError
from .files import write_whole
from .trees import tensors_in


class Store:
    def __init__(self, budget: int) -> None:
        self._free = budget
        self._held: dict[str, tuple[Any, int]] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="subgraph-extract-")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._held.clear()
        self._folder.cleanup()

    def __contains__(self, key: str) -> bool:
        return key in self._held or Path(self._folder.name, key).exists()

    def reserve(self, size: int) -> None:
        """Leave this much of the budget to something else."""
        self._free -= size

    def put(self, key: str, value: Any) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors_in(value))
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        if (size := sum(sizes.values())) <= self._free:
            self._held[key] = value, size
            self._free -= size
            return
        try:
            write_whole(Path(self._folder.name, key), lambda file: torch.save(value, file))
        except ExtractionError as error:
            raise ExtractionError(
                f"Activations do not fit in {tempfile.gettempdir()}: {error.__cause__}. "
                "Point TMPDIR at a larger disk, raise memory_budget, or pass less data."
            ) from error

    def peek(self, key: str) -> Any:
        if key in self._held:
            return self._held[key][0]
        return torch.load(Path(self._folder.name, key), weights_only=False)  # It is our own.

    def take(self, key: str) -> Any:
        value = self.peek(key)
        if key in self._held:
            self._free += self._held.pop(key)[1]
        else:
            Path(self._folder.name, key).unlink()
        return value
