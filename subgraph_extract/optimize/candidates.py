"""The files that `ship` chooses from: each written, run in its runtime, and timed."""

import functools
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ..analysis.samples import Batch
from ..analysis.workspace import Workspace
from ..deploy.onnx_file import DynamicAxes, export_onnx
from ..deploy.processors import why_not_here
from ..deploy.proof_file import as_written
from ..deploy.runtime import Runtime
from ..deploy.session import Session
from ..errors import ExtractionError
from ..extract.placement import Placement
from ..ir.graph_model import GraphModel
from ..ir.selection import select
from ..report import Report, Row
from ..support import ranks
from ..support.data import rows_of
from ..support.inputs import Signature, as_arguments
from ..support.models import device_of
from ..support.timing import race
from .targets import Subject, Verdict


@dataclass(eq=False)
class Candidate:
    title: str
    runtime: Runtime
    path: Path
    placement: Placement | None
    """Of the quantized model. `None` for the float one."""
    subject: Subject
    integers: float
    """Its share of the layers."""
    batch: int | None
    """The only size that the file takes, where the model's code fixes it."""
    expected: float | None = None
    ms: float | None = None
    verdict: Verdict | None = None
    proof: Report | None = None
    rows: list[Row] = field(default_factory=list)
    """How it differs from the model that was given."""
    steps: dict[str, Report] = field(default_factory=dict)

    @property
    def has_failed(self) -> bool:
        is_missed = self.verdict is not None and self.verdict.word == "missed"
        return is_missed or (self.proof is not None and not self.proof)


class Files:
    """Writes candidates into a folder, with the model's own names for its inputs and outputs."""

    def __init__(
        self,
        workspace: Workspace,
        path: Path,
        processor: str,
        dynamic_axes: DynamicAxes | None,
        output_names: list[str] | None,
    ) -> None:
        self.workspace, self.path, self.processor = workspace, path, processor
        first, self.candidates = workspace.samples.first, list[Candidate]()
        single = rows_of(first, slice(1))
        self.example = single if workspace.accepts(single) else first
        whole = select(workspace.reference(first), [""], [""])
        names = [f"{x}_out" if x in whole.inputs else x for x in output_names or whole.outputs]
        self._names: Any = {"input_names": list(whole.inputs), "output_names": names}
        if not isinstance(dynamic_axes, Mapping | None):
            raise ExtractionError('dynamic_axes must be like {"image": {2: "height", 3: "width"}}.')
        self._axes = self._varying_axes(list(whole.inputs))
        for name, axes in (dynamic_axes or {}).items():
            labels = axes if isinstance(axes, Mapping) else {x: f"axis{x}" for x in axes}
            self._axes[name] = self._axes.get(name, {}) | dict(labels)

    def write(self, title: str, runtime: Runtime, placement: Placement | None) -> Candidate:
        path, graph = (
            self.path.parent / str(len(self.candidates)) / self.path.name,
            self.workspace.graph(placement),
        )
        path.parent.mkdir(exist_ok=True)
        options = {"runtime": runtime.name, "processor": self.processor, **self._names}
        with warnings.catch_warnings(action="ignore"):
            export_onnx(graph, self.example, path, dynamic_axes=self._axes or None, **options)
        batch = _fixed_batch(path)
        file = File(functools.partial(self.session, runtime, path), graph, batch == 1)
        subject = Subject(functools.partial(self._run, file), lambda: file)
        layers = self.workspace.program(placement).matches.values() if placement else ()
        integers = sum(x.layer.grid is not None for x in layers) / (len(layers) or 1)
        self.candidates.append(Candidate(title, runtime, path, placement, subject, integers, batch))
        return self.candidates[-1]

    def session(self, runtime: Runtime, path: Path) -> Session:
        """With its default options. Where it cannot run here, what the file says is computed."""
        if why_not_here(runtime, self.processor):
            return as_written(path)
        return runtime.session(path, torch.get_num_threads())

    def time(self, candidates: list[Candidate], keeps_first: bool = False) -> None:
        """In turns and on one thread, so that other work on the machine slows all alike.

        With `keeps_first`, that one's time stays, and the others are scaled to compare with it.
        """
        inputs = self.workspace.routes[0].reference.inputs(self.example)
        timed = [x for x in candidates if not why_not_here(x.runtime, self.processor)]
        works = {
            str(x.path): functools.partial(x.runtime.session(x.path, 1).run, inputs) for x in timed
        }
        timings = ranks.gather(race(works, torch.device("cpu"), rounds=41, patience=4.0))[0]
        medians = [timing.median * 1e3 for timing in timings.values()]
        scale = timed[0].ms / medians[0] if keeps_first and timed and timed[0].ms else 1.0
        for candidate, ms in zip(timed, medians, strict=True):
            candidate.ms = ms * scale

    def _run(self, file: "File", batch: Batch) -> list[Tensor]:
        args, kwargs = as_arguments(batch.load())
        results, replay = file.outputs(args, kwargs), self.workspace.route(batch).reference
        return [results[x.position].to(x.node.device) for x in replay.outputs.values()]

    def _varying_axes(self, names: list[str]) -> dict[str, dict[int, str]]:
        """Those along which the data differs in size. Sizes that are always equal share a name."""
        replay, found = self.workspace.routes[0].reference, dict[str, dict[int, str]]()
        mine = [
            [x.shape for x in replay.inputs(batch.load())]
            for batch in self.workspace.samples.batches
        ]
        shapes, labels = ranks.joined(mine), dict[Any, str]()
        for name, of_input in zip(names, zip(*shapes, strict=True), strict=True):
            for axis, sizes in enumerate(zip(*of_input, strict=False)):
                if axis and len(set(sizes)) > 1:
                    found.setdefault(name, {})[axis] = labels.setdefault(
                        sizes, f"{name}_axis{axis}"
                    )
        return found


def _fixed_batch(path: Path) -> int | None:
    sizes: Any = [x.shape[0] for x in ir.load(path).graph.inputs if x.shape]
    return sizes[0] if sizes and all(isinstance(x, int) for x in sizes) else None


class File(nn.Module):
    """A file in its runtime. It takes the model's arguments, and gives its kind of result."""

    def __init__(self, load: Any, graph: GraphModel, takes_one_sample: bool) -> None:
        super().__init__()
        self._load, self._takes_one_sample = functools.cache(load), takes_one_sample
        self.placeholder = nn.Parameter(torch.empty(0, device=device_of(graph)), False)
        """For code that asks a model's parameters for its device."""
        self._signature: Signature = graph.input_signature
        self._result_of = graph.result_maker()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        device = self._signature.tensors(args, kwargs)[0].device
        return self._result_of([y.to(device) for y in self.outputs(args, kwargs)])

    def outputs(self, args: Any, kwargs: Any) -> list[Tensor]:
        inputs = self._signature.tensors(args, kwargs)
        if not self._takes_one_sample or math.prod(inputs[0].shape[:1]) == 1:
            return self._load().run(inputs)
        rows = (list(rows_of(tuple(inputs), [n])) for n in range(len(inputs[0])))
        return [torch.cat(parts) for parts in zip(*map(self._load().run, rows), strict=True)]

    def __deepcopy__(self, memo: Any) -> "File":
        """It holds nothing that a caller could change."""
        return self
