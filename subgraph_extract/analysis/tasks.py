"""What `agreement` means: one score for each sample, against the float model's result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ExtractionError, check_choice, quoted
from ..ir import chain, ops
from ..ir.linear_op import LinearOp
from ..ir.node import Node, Tape
from ..support.trees import map_tensors, tensors_in
from . import TASKS, detections
from .outputs import KEEP_LOGITS, Output, are_probabilities, outputs_of

Score = Callable[[Any, Any, Tensor | None], float | None]
"""Of the float result for one sample, another's, and its mask. `None` if it tells nothing."""
_KEEP_SCORES = KEEP_LOGITS | {"softmax", "sigmoid", "interpolate", "upsample_bilinear2d"}
_SCORE_NAMES = ("logits", "score", "prob", "pred", "class", "mask", "seg")


class Task(NamedTuple):
    name: str
    score: Score
    ignored: str = ""
    """The names of the outputs that have no say."""
    logits: int | None = None
    """The position of the class scores, if one output has them for whole samples."""


def check_task(task: Any) -> None:
    if not (task is None or callable(task)):
        check_choice("task", task, TASKS)


def task_for(task: Any, tape: Tape, seen: Sequence[Any]) -> Task:
    """`seen` are the float model's results for some samples."""
    if callable(task):
        return Task(getattr(task, "__name__", "own").strip("<>"), _own(task))
    outputs = outputs_of(tape)
    scores = [x for name, x in outputs.items() if _has_classes(name, x, tape)]
    name = task or _usual_task(outputs, scores)
    if name == "detections":
        read = detections.reader_for(seen)
        return Task(name, lambda truth, result, _: detections.f1(read(truth), read(result)))
    if name == "embeddings":
        chosen = [x for key, x in outputs.items() if "embed" in key] or [*outputs.values()][:1]
        return Task(name, _worst({x.position: _cosine for x in chosen}), _others(outputs, chosen))
    fitting = [x for x in outputs.values() if _has_positions(x) == (name == "pixels")]
    if not (chosen := [x for x in scores if x in fitting] or fitting[:1]):
        wanted = "each position" if name == "pixels" else "whole samples"
        raise ExtractionError(f"task={name!r} needs scores for {wanted}. {_choices(outputs)}")
    make = {"classes": _same_class, "labels": _same_labels, "pixels": _overlap}[name]
    values = {x: [tensors_in(result)[x.position] for result in seen] for x in chosen}
    score = _worst({x.position: make(x, values[x]) for x in chosen})
    is_one = name == "classes" and len(chosen) == 1 and _class_axis(chosen[0]) is not None
    return Task(name, score, _others(outputs, chosen), chosen[0].position if is_one else None)


def by_sample(result: Any, size: int) -> list[Any]:
    """Each keeps its batch axis. A result that has no row for each sample stays whole."""
    if isinstance(result, list | tuple) and all(isinstance(x, Mapping) for x in result):
        return [result[n : n + 1] for n in range(size)] if len(result) == size else [result]
    if tensors_in(result)[0].shape[:1] != (size,):
        return [result]

    def row(number: int) -> Any:
        return map_tensors(result, lambda y: y[[number]] if y.shape[:1] == (size,) else y)

    return list(map(row, range(size)))


def _usual_task(outputs: dict[str, Output], scores: list[Output]) -> str:
    if len(set(map(_has_positions, scores))) != 1 or any("box" in name for name in outputs):
        raise ExtractionError(f"It is not clear what is to agree. {_choices(outputs)}")
    return "pixels" if _has_positions(scores[0]) else "classes"


def _others(outputs: dict[str, Output], chosen: list[Output]) -> str:
    return ", ".join(name for name, x in outputs.items() if x not in chosen)


def _choices(outputs: dict[str, Output]) -> str:
    shapes = ", ".join(f"{name} {x.node.shape}" for name, x in outputs.items())
    return (
        f"The model gives {shapes}. Name the task: {quoted(TASKS)}, or in Python a function of "
        "the float outputs and the others. Or aim at output_sqnr."
    )


def _has_classes(name: str, output: Output, tape: Tape) -> bool:
    """Whether it is labels, or scores that are called so or come straight from a layer."""
    node = output.node
    if node.dtype is not None and not node.dtype.is_floating_point:
        return True
    if _class_axis(output) is None:
        return False
    if not name.startswith("out"):
        return name == "cls" or any(word in name.lower() for word in _SCORE_NAMES)
    is_a_picture = len(node.shape or ()) > 3 and node.shape in [x.shape for x in tape.inputs]
    return _layer_before(node) is not None and not is_a_picture


def _layer_before(output: Node) -> LinearOp | None:
    node: Node | None = output
    while node is not None and node.kind in _KEEP_SCORES:
        node = chain.activation_of(node)
    return LinearOp.of(node) if node is not None and node.kind in ops.LAYERS else None


def _class_axis(output: Output) -> int | None:
    """`None` for labels, and for one score alone."""
    shape, layer = output.node.shape or (), _layer_before(output.node)
    if len(shape) < 2 or not (output.node.dtype and output.node.dtype.is_floating_point):
        return None
    is_last = len(shape) == 3 if layer is None else not layer.kernel
    axes = [len(shape) - 1, 1] if is_last else [1, len(shape) - 1]
    axis = next((x for x in axes if layer and shape[x] == layer.channels), axes[0])
    return None if shape[axis] == 1 or (layer and layer.channels == 1) else axis


def _has_positions(output: Output) -> bool:
    axis = _class_axis(output)
    return any(size > 1 for n, size in enumerate(output.node.shape or ()) if n not in (0, axis))


def _worst(scores: Mapping[int, Score]) -> Score:
    """Of the outputs at these positions. One that has another shape is all wrong."""

    def worst(truth: Any, result: Any, mask: Tensor | None) -> float | None:
        expected, actual = tensors_in(truth), tensors_in(result)
        if len(expected) != len(actual) or any(
            expected[n].shape != actual[n].shape for n in scores
        ):
            return 0.0
        found = (score(expected[n], actual[n], mask) for n, score in scores.items())
        return min((x for x in found if x is not None), default=None)

    return worst


def _own(function: Callable[[Any, Any], Any]) -> Score:
    def score(truth: Any, result: Any, mask: Tensor | None) -> float | None:
        value = function(map_tensors(truth, Tensor.clone), result)
        try:
            number = float(torch.as_tensor(value).double().mean())
        except (TypeError, ValueError, RuntimeError) as error:
            raise ExtractionError(
                f"task must give a score for each sample, not {value!r}."
            ) from error
        if not -1e30 < number <= 1.001:
            raise ExtractionError(f"task must give scores of at most 1, and it gave {number}.")
        return number

    return score


def _threshold(seen: list[Tensor]) -> float:
    """Of probabilities, or else of logits."""
    return 0.5 if all(map(are_probabilities, seen)) else 0.0


def _classifier(output: Output, seen: list[Tensor]) -> Callable[[Tensor], Tensor]:
    axis, threshold = _class_axis(output), _threshold(seen)

    def classes(y: Tensor) -> Tensor:
        if not y.is_floating_point():
            return y.long()
        labels = (y > threshold).long() if axis is None else y.argmax(axis)
        return labels.masked_fill(y.isnan() if axis is None else y.isnan().any(axis), -1)

    return classes


def _same_class(output: Output, seen: list[Tensor]) -> Score:
    classes = _classifier(output, seen)
    return lambda truth, y, _: float((classes(truth) == classes(y)).float().mean())


def _same_labels(output: Output, seen: list[Tensor]) -> Score:
    threshold = _threshold(seen)
    return lambda truth, y, _: float(torch.equal(truth > threshold, y > threshold))


def _overlap(output: Output, seen: list[Tensor]) -> Score:
    """The mean over the classes that a sample has. The background does not count."""
    classes = _classifier(output, seen)
    background = torch.cat([classes(y).flatten() for y in seen]).mode().values

    def overlap(truth: Tensor, y: Tensor, mask: Tensor | None) -> float | None:
        pair = torch.stack([classes(truth).flatten(), classes(y).flatten()])
        if mask is not None and mask.numel() == pair.shape[1]:
            pair = pair[:, mask.flatten()]
        present, (theirs, ours) = pair.unique(return_inverse=True)
        both, *each = (
            x.bincount(minlength=len(present)) for x in (ours[ours == theirs], ours, theirs)
        )
        overlaps = (both / (each[0] + each[1] - both))[present != background]
        return float(overlaps.mean()) if len(overlaps) else None

    return overlap


def _cosine(truth: Tensor, y: Tensor, mask: Tensor | None) -> float:
    def pooled(x: Tensor) -> Tensor:
        if x.dim() != 3:
            return x.flatten().double()
        is_masked = mask is not None and mask.shape == x.shape[:2]
        return (x[mask] if is_masked else x.flatten(0, 1)).double().mean(0)

    first, second = pooled(truth), pooled(y)
    cosine = first @ second / (first.norm() * second.norm())
    return 1.0 if torch.equal(first, second) else float(cosine.nan_to_num(0, 0, 0).clamp(-1, 1))
