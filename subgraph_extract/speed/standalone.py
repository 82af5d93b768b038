"""A whole model's region, called as the model is."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..errors import GuardError
from ..frontends.sandbox import positional_names
from ..modules.region import Region
from ..released import Versioned
from ..support.data import inputs_for
from ..support.inputs import as_arguments
from ..support.models import unwrap
from ..support.trees import Keys, keyed_leaves, map_tensors, tensors_in


class Standalone(Versioned, nn.Module):
    """Stands in for a model that cannot be pickled with its engine: NNCF's, or an FX graph."""

    def __init__(self, model: nn.Module, region: Region, example: Any, result: Any) -> None:
        super().__init__()
        self.region, self.result = region, map_tensors(result, lambda y: y.new_empty(0))
        self.names = positional_names(type(unwrap(model)).forward)
        given = self._leaves(*as_arguments(example))
        keys = {id(value): key for key, value in given.items()}
        self.keys = [keys[id(x)] for x in inputs_for(model, example)]
        self.flags = _flags(given)
        self.eval()

    @property
    def takes_one_tensor(self) -> bool:
        """As its first argument, and nothing else."""
        return list(self.flags) == [((*self.names, 0)[0],)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = iter(tensors_in(self.region(*self.inputs(args, kwargs))))
        return map_tensors(self.result, lambda _: next(outputs))

    def inputs(self, args: Any, kwargs: Any) -> tuple[Tensor, ...]:
        given = self._leaves(args, kwargs)
        if _flags(given) != self.flags:
            raise GuardError(
                "The model was accelerated for other arguments than these. Accelerate it again, "
                "with example inputs like them."
            )
        return tuple(given[key] for key in self.keys)

    def _leaves(self, args: Any, kwargs: Any) -> dict[Keys, Any]:
        names = [*self.names, *range(len(self.names), len(args))]
        return dict(keyed_leaves(dict(zip(names, args, strict=False)) | kwargs))


def _flags(given: dict[Keys, Any]) -> dict[Keys, str]:
    return {key: "" if isinstance(x, Tensor) else repr(x) for key, x in given.items()}
