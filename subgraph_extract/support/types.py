"""Names for what users hand in. Each takes many forms, so none is narrower than `Any`."""

from __future__ import annotations

from typing import Any, TypeAlias

Model: TypeAlias = Any
"""An `nn.Module`, an `ExportedProgram` or a `Graph`."""
Inputs: TypeAlias = Any
"""One call's: a tensor, a tuple of positional arguments or a dict of keyword arguments."""
Data: TypeAlias = Any
"""An iterable of batches, or an `nncf.Dataset`."""
