"""What a quantized model's tensors cannot tell of how it was made. It is saved with the model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..support.models import unwrap

_VERSION, _ATTRIBUTE = 1, "_quantization_history"


class Rescaling(NamedTuple):
    """The quantized layer's weight is the float one's times these, one for each channel."""

    inputs: Tensor | None = None
    outputs: Tensor | None = None

    def then(self, other: "Rescaling") -> "Rescaling":
        pairs = zip(self, other, strict=True)
        return Rescaling(*(b if a is None else a if b is None else a * b.to(a) for a, b in pairs))

    def to(self, device: torch.device | None) -> "Rescaling":
        return Rescaling(*(None if x is None else x.to(device) for x in self))


@dataclass(frozen=True)
class History:
    fitted_on: frozenset[str] = frozenset()
    """The digests of the samples that ranges or integers were fitted on."""
    rescalings: Mapping[str, Rescaling] = field(default_factory=dict)
    """By layer, the channel scales that were moved into it."""
    is_calibrated: bool = False
    """Whether layers make up for the quantizers before them."""
    runtime: str | None = None
    """The one that the quantizers were placed for."""

    @staticmethod
    def of(model: nn.Module) -> "History":
        text = vars(unwrap(model)).get(_ATTRIBUTE)
        return History() if text is None else History.from_json(json.loads(text))

    def attach_to(self, model: Any) -> None:
        """As text, so that the model pickles as it did."""
        vars(unwrap(model))[_ATTRIBUTE] = json.dumps(self.to_json())

    def to_json(self) -> dict[str, Any]:
        rescalings = {
            name: [None if x is None else x.tolist() for x in sides]
            for name, sides in self.rescalings.items()
        }
        listed = {"fitted_on": sorted(self.fitted_on), "rescalings": rescalings}
        return {"version": _VERSION, **vars(self), **listed}

    @staticmethod
    def from_json(stored: Any) -> "History":
        try:
            if stored["version"] > _VERSION:
                raise ExtractionError(
                    "The model is from a later release. Upgrade subgraph-extract."
                )
            rescalings = {
                name: Rescaling(*(None if x is None else torch.tensor(x) for x in sides))
                for name, sides in stored["rescalings"].items()
            }
            fitted_on = frozenset(map(str, stored["fitted_on"]))
            return History(fitted_on, rescalings, stored["is_calibrated"], stored["runtime"])
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise ExtractionError(f"The model's history is damaged: {error!r}.") from error
