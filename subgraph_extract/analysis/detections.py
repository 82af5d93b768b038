"""Reads the objects out of a detector's result for one sample, and scores them against float's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..support.trees import named_tensors, tensors_in
from .outputs import are_probabilities

_SURE, _OVERLAP, _MOST_OBJECTS = 0.5, 0.5, 1000


class Objects(NamedTuple):
    boxes: Tensor
    """By their corners."""
    classes: Tensor


Reader = Callable[[Any], Objects]


def reader_for(results: Sequence[Any]) -> Reader:
    """From some of the float model's results, as their shapes leave the conventions open."""
    names = _by_last_name(results[0])
    boxes = [k for k, y in names.items() if y.shape[-1:] == (4,) and ("box" in k or k.isdigit())]
    if {"boxes", "scores", "labels"} <= names.keys():
        return _listed
    if boxes and names.keys() - set(boxes):
        scores = next((k for k in names if "logits" in k), None) or min(names.keys() - set(boxes))
        return _queries(scores, boxes[0], results)
    if tensors_in(results[0])[0].dim() == 3:
        return _anchors([tensors_in(x)[0] for x in results])
    raise _unknown()


def f1(expected: Objects, actual: Objects) -> float | None:
    """`None` if neither has an object: agreeing on that must not make up for one that is lost."""
    overlaps = _overlaps(actual, expected)
    if not (total := sum(overlaps.shape)):
        return None
    matched = 0
    while overlaps.numel() and overlaps.max() >= _OVERLAP:
        ours, theirs = divmod(int(overlaps.argmax()), overlaps.shape[1])
        overlaps[ours], overlaps[:, theirs], matched = 0, 0, matched + 1
    return 2 * matched / total


def _listed(result: Any) -> Objects:
    """As torchvision gives them."""
    found = _by_last_name(result)
    sure = found["scores"].flatten() > _SURE
    return Objects(found["boxes"].reshape(-1, 4)[sure], found["labels"].flatten()[sure])


def _queries(scores: str, boxes: str, results: Sequence[Any]) -> Reader:
    """DETR's last class is "no object", and wins most queries. Its later kin have no such class."""
    logits = torch.cat([_by_last_name(x)[scores].flatten(0, -2) for x in results])
    is_probability = are_probabilities(logits)
    shares = logits if is_probability else logits.exp()
    is_softmax = bool((shares.sum(1) - 1).abs().max() < 0.01)
    is_softmax = is_softmax or (not is_probability and bool(logits[:, -1].median() > 0))
    has_no_object = is_softmax and int(logits.argmax(1).mode().values) == logits.shape[1] - 1 > 0

    def read(result: Any) -> Objects:
        y, places = (_by_last_name(result)[key].flatten(0, -2).float() for key in (scores, boxes))
        if not is_probability:
            y = y.softmax(1) if has_no_object else y.sigmoid()
        best, classes = (y[:, :-1] if has_no_object else y).max(1)
        return Objects(_corners(places)[best > _SURE], classes[best > _SURE])

    return read


def _anchors(tensors: list[Tensor]) -> Reader:
    """A YOLO's: a box and the classes' scores for each anchor, perhaps with an objectness between.

    One that suppresses its own duplicates gives corners, a score and a class.
    """
    first = tensors[0]
    axis = next((x for x in sorted((1, 2), key=first.size) if _has_attributes(first, x)), None)
    if axis is None:
        raise _unknown()
    rows = torch.cat([y.movedim(axis, -1).flatten(0, 1) for y in tensors])
    is_final, sure = _is_final(rows), rows[rows[:, 4] > _SURE]
    has_objectness = 2 * int((sure[:, 5:] > _SURE).any(1).sum()) > len(sure)

    def read(result: Any) -> Objects:
        y = tensors_in(result)[0].movedim(axis, -1).flatten(0, 1).float()
        if is_final:
            return Objects(y[y[:, 4] > _SURE, :4], y[y[:, 4] > _SURE, 5].round())
        best, classes = (y[:, 4:5] * y[:, 5:] if has_objectness else y[:, 4:]).max(1)
        order = best.argsort(descending=True)[: min(int((best > _SURE).sum()), _MOST_OBJECTS)]
        return _without_duplicates(Objects(_corners(y[order, :4]), classes[order]))

    return read


def _has_attributes(y: Tensor, axis: int) -> bool:
    rows = y.movedim(axis, -1).flatten(0, 1)
    scores = rows[:, 4:5] if _is_final(rows) else rows[:, 4:]
    return bool(scores.numel()) and are_probabilities(scores)


def _is_final(rows: Tensor) -> bool:
    return rows.shape[1] == 6 and torch.equal(rows[:, 5], rows[:, 5].round())


def _without_duplicates(objects: Objects) -> Objects:
    """The surest come first, and suppress those that they overlap."""
    is_duplicate = _overlaps(objects, objects).triu(1) >= _OVERLAP
    kept = torch.ones(len(is_duplicate), dtype=torch.bool)
    for number in is_duplicate.any(1).nonzero().flatten():
        kept &= ~(is_duplicate[number] & kept[number])
    return Objects(objects.boxes[kept], objects.classes[kept])


def _overlaps(first: Objects, second: Objects) -> Tensor:
    """Intersection over union, for each pair of one class. Equal boxes overlap, even if empty."""
    a, b = first.boxes[:, None].float(), second.boxes[None].float()
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).relu().prod(-1)
    areas = sum((x[..., 2:] - x[..., :2]).relu().prod(-1) for x in (a, b))
    overlaps = (shared / (areas - shared)).nan_to_num().maximum((a == b).all(-1))
    return overlaps * (first.classes[:, None] == second.classes)


def _corners(boxes: Tensor) -> Tensor:
    centres, halves = boxes[:, :2], boxes[:, 2:].abs() / 2
    return torch.cat([centres - halves, centres + halves], 1)


def _by_last_name(result: Any) -> dict[str, Tensor]:
    """The first of each name. Later ones are of auxiliary heads."""
    return {k.rpartition(".")[2]: y for k, y in reversed(named_tensors(result).items())}


def _unknown() -> ExtractionError:
    return ExtractionError(
        "task=\"detections\" reads DETR's logits and boxes, a YOLO's tensor, or torchvision's "
        "boxes, scores and labels. For another layout, pass a function as the task."
    )
