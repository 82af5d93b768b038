"""Several files of one model, scored and timed in a runtime beside its float file."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from subgraph_extract.deploy import runtimes
from subgraph_extract.report import Row
from subgraph_extract.support.timing import race
from subgraph_extract.support.trees import tensors_in

Accuracy = Callable[[Tensor, Tensor], dict[str, float]]
"""From a file's results and the float file's."""


def contest(
    runtime: str,
    files: Mapping[str, Path],
    unseen: list[Any],
    accuracy: Accuracy,
    timed: Mapping[str, Any],
    result_of: Callable[[list[Tensor], Any], Tensor] = lambda outputs, batch: outputs[0],
) -> dict[str, Row]:
    """One of `files` is "float". `timed` has a batch for each column of speeds, on one thread.

    Where the runtime cannot run, onnxruntime gives the accuracy, and there are no times.
    """
    can_run = runtimes.named(runtime).session.is_available()
    kind = runtimes.named(runtime if can_run else "onnxruntime").session
    results, rows = {}, {title: {"name": title} for title in files}
    for title, path in sorted(files.items(), key=lambda item: item[0] != "float"):
        session = kind(path, full_precision=title == "float")
        results[title] = torch.cat([result_of(session.run(tensors_in(x)), x) for x in unseen])
        rows[title] |= accuracy(results[title], results["float"])
    for column, inputs in ((key, tensors_in(x)) for key, x in timed.items() if can_run):
        shapes = [x.shape for x in inputs]
        works = {k: functools.partial(kind(x, 1, shapes).run, inputs) for k, x in files.items()}
        times = race(works, torch.device("cpu"), rounds=61, patience=20)
        for title, timing in times.items():
            rows[title][column] = times["float"].median / timing.median
    return rows


def agreement(actual: Tensor, expected: Tensor) -> dict[str, float]:
    return {"agreement": float((actual.argmax(1) == expected.argmax(1)).float().mean())}


def cosine(actual: Tensor, expected: Tensor) -> dict[str, float]:
    return {"cosine": float(torch.cosine_similarity(actual, expected).mean())}


def mean_of_tokens(outputs: list[Tensor], batch: Mapping[str, Tensor]) -> Tensor:
    mask = batch["attention_mask"][..., None].cpu()
    return (outputs[0] * mask).sum(1) / mask.sum(1)
