"""The forms that `data` may take."""

import hashlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..errors import ExtractionError
from .inputs import Data, Inputs, as_arguments
from .models import device_of, unwrap
from .trees import map_tensors, tensors_in

Transform = Callable[[Any], Any] | None

_LABELLED = (
    "Batch {number} has {count} items, which {why}. If it is (image, label), pass "
    "transform=lambda batch: batch[0]. If all are inputs of the model, pass transform=tuple."
)


def batches(model: nn.Module, data: Data, transform: Transform) -> Iterator[Inputs]:
    """Each batch as example inputs for `model`, checked. There is at least one."""
    return _checked(model, items_of(data), transform)


def items_of(data: Data) -> Any:
    if hasattr(data, "get_inference_data"):  # An nncf.Dataset.
        data = data.get_inference_data()
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if isinstance(data, Tensor | Mapping | str) or not iterable:
        raise ExtractionError(
            f"data must be an iterable of batches, not a {type(data).__name__}. "
            "For one batch, pass [batch]."
        )
    return data


def labelled(data: Iterable[Inputs], name: str = "batch") -> Iterator[tuple[str, Inputs]]:
    """Each batch with what to call it in a message. An empty one is dropped, with a warning."""
    count = 0
    for number, batch in enumerate(data):
        if tensors_of(batch)[0].numel():
            count += 1
            yield f"{name} {number}", batch
        else:
            warnings.warn(f"{name.capitalize()} {number} is empty, and is left out.", stacklevel=2)
    if not count:
        raise ExtractionError("Every batch is empty. Pass at least one sample.")


def tensors_of(batch: Inputs) -> list[Tensor]:
    return tensors_in(as_arguments(batch))


def inputs_for(model: nn.Module, batch: Inputs) -> list[Tensor]:
    """The batch's tensors on the model's device, in the order of its tape's inputs."""
    return [x.to(device_of(model)) for x in ordered_inputs(model, batch)]


def ordered_inputs(model: nn.Module, batch: Inputs) -> list[Tensor]:
    if isinstance(batch, Mapping) and isinstance(graph := unwrap(model), fx.GraphModule):
        batch = inspect.signature(graph.forward).bind(**batch).arguments
    return tensors_of(batch)


def bytes_of(tensor: Tensor) -> memoryview:
    """To hash it, whatever its type and device."""
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def digest(parts: Iterable[Any]) -> str:
    """The SHA-256 of tensors and plain values."""
    total = hashlib.sha256()
    for part in parts:
        total.update(bytes_of(part) if isinstance(part, Tensor) else repr(part).encode())
    return total.hexdigest()


def size_of(batch: Inputs) -> int:
    return max(1, sum(tensors_of(batch)[0].shape[:1]))


def rows_of(batch: Inputs, rows: slice | list[int]) -> Inputs:
    """Some of its samples."""
    size = size_of(batch)
    return map_tensors(batch, lambda x: x[rows] if x.shape[:1] == (size,) else x)


def _checked(model: nn.Module, data: Data, transform: Transform) -> Iterator[Any]:
    number = -1
    for number, item in enumerate(data):
        batch = item if transform is None else transform(item)
        if isinstance(batch, list | tuple) and len(batch) > 1:
            if isinstance(batch, list) or not _takes(model, batch):
                why = "come as a list" if isinstance(batch, list) else "the model does not take"
                raise ExtractionError(_LABELLED.format(number=number, count=len(batch), why=why))
        elif isinstance(batch, list):  # What a DataLoader makes of a TensorDataset.
            batch = tuple(batch)
        first, *others = tensors_of(batch)
        # An attention mask may hold infinities.
        if not first.isfinite().all() or any(x.isnan().any() for x in others):
            raise ExtractionError(f"Batch {number} holds NaN or infinity. Remove or repair it.")
        yield batch
    if number < 0:
        raise ExtractionError("data is empty. Pass at least one batch; a generator is good once.")


def _takes(model: nn.Module, batch: Inputs) -> bool:
    try:
        inspect.signature(unwrap(model).forward).bind(*batch)
    except TypeError:
        return False
    return True
