"""An engine: one fast way to run a block, a region or a model, as it is at one moment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..deploy import runtimes
from ..errors import ExtractionError, GuardError
from ..extract.region import Region
from ..ir.node import Depends
from ..released import Versioned
from . import fusion
from .cuda_graph import CudaGraphs
from .in_runtime import InRuntime
from .layers import KERNELS
from .reference import BlockReference, Reference


@dataclass
class Recipe(Versioned):
    """All that it takes to build an engine again, after a pickle or a change of weights."""

    backend: str
    """A way to run, and then any of "int8" and "cuda_graph", with commas between."""
    kernels: dict[Any, str] = field(default_factory=dict)
    """The fastest for each kind of block."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).pop("notes", None)  # Version 1 kept here what the report does now.

    @property
    def parts(self) -> list[str]:
        return self.backend.split(", ")

    @property
    def way(self) -> str:
        return "folded" if self.backend == "cuda_graph" else self.parts[0]


class Engine:
    """Takes tensors in order, and raises `GuardError` for inputs that it was not made for.

    Building one checks it against its reference, and raises if they differ. It owns all the
    memory that it reads. `note` hears what it does less well than its name says.
    """

    def __init__(self, recipe: Recipe, reference: Reference, note: Callable[[str], None]) -> None:
        if reference.obstacle:
            raise ExtractionError(reference.obstacle)
        if "int8" in recipe.parts and isinstance(reference, BlockReference):
            reference = reference.on_its_grid
        self.backend, subject = recipe.backend, reference.subject
        self.run = _build(recipe, reference, note)
        if "cuda_graph" in recipe.parts:
            if subject.cut and any(x.depends is Depends.DATA for x in subject.cut.guards):
                raise ExtractionError("a graph cannot follow a branch on a tensor's value")
            self.run = CudaGraphs(self.run, subject.inputs, note)
        reference.check(self.run)


def _build(recipe: Recipe, reference: Reference, note: Callable[[str], None]) -> Callable[..., Any]:
    way, subject = recipe.way, reference.subject
    if way in runtimes.NAMES:
        return InRuntime(way, subject)
    module: nn.Module
    if isinstance(reference, BlockReference):
        module = KERNELS.get(way, KERNELS["folded"])(reference.block, *subject.inputs)
    else:
        assert subject.cut is not None
        cut = subject.cut
        cut = fusion.with_kernels(cut, recipe.kernels, note) if way == "kernels" else cut
        module = Region(fusion.frozen(cut))
    if way == "compiled":
        compiled = torch.compile(module, dynamic=False, options={"freezing": True})
        return _only_for(subject.inputs, compiled)
    return module.forward


def _only_for(example: Sequence[Tensor], function: Callable[..., Any]) -> Callable[..., Any]:
    shapes = [x.shape for x in example]

    def run(*inputs: Tensor) -> Any:
        if [x.shape for x in inputs] != shapes:
            raise GuardError("It was made for the example's shapes.")
        return function(*inputs)

    return run
