"""A whole model's region, called as the model is."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..extract.region import Region
from ..frontends.sandbox import positional_names
from ..released import Versioned
from ..support.data import ordered_inputs
from ..support.inputs import as_arguments
from ..support.models import unwrap
from ..support.signature import Signature
from ..support.trees import map_tensors, tensors_in


class Standalone(Versioned, nn.Module):
    """Stands in for a model that cannot be pickled with its engine: NNCF's, or an FX graph."""

    def __init__(self, model: nn.Module, region: Region, example: Any, result: Any) -> None:
        super().__init__()
        self.region, self.result = region, map_tensors(result, lambda y: y.new_empty(0))
        names, inputs = (
            positional_names(type(unwrap(model)).forward),
            ordered_inputs(model, example),
        )
        self.names, self.keys, self.flags, _ = Signature.of(names, as_arguments(example), inputs)
        self.eval()

    @property
    def takes_one_tensor(self) -> bool:
        """As its first argument, and nothing else."""
        return list(self.flags) == [((*self.names, 0)[0],)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = iter(tensors_in(self.region(*self.inputs(args, kwargs))))
        return map_tensors(self.result, lambda _: next(outputs))

    def inputs(self, args: Any, kwargs: Any) -> tuple[Tensor, ...]:
        return tuple(Signature(self.names, self.keys, self.flags).tensors(args, kwargs))
