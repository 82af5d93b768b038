"""From a model and an accuracy to the fastest file that meets it."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..analysis.batch_axis import check_is_batch_first
from ..analysis.positions import MaskFunction
from ..analysis.samples import Side
from ..analysis.workspace import Workspace
from ..deploy import runtimes
from ..deploy.onnx_file import DynamicAxes
from ..deploy.processors import check_processor
from ..deploy.runtime import Runtime
from ..errors import ExtractionError, check_names
from ..extract.extraction import program_without_branches, source_of
from ..extract.place import only_outputs
from ..support.data import Transform, batches, rows_of, size_of
from ..support.files import PathLike, replacing
from ..support.inputs import Data, Inputs, Model
from ..support.memory import ignoring, on_out_of_memory
from ..support.state import measuring
from .aims import Aim
from .calibrate import calibrated
from .candidates import Files
from .journal import Journal
from .search import Search, installed_runtimes
from .shipment import Shipment, shipment_of
from .truth import check_has_fixed_ranges, check_is_a_twin


@on_out_of_memory("the size of each batch")
@measuring
def ship(
    model: Model,
    data: Data,
    path: PathLike,
    *,
    agreement: float | None = None,
    output_sqnr: float | None = None,
    metric: Callable[[Any], float] | None = None,
    max_drop: float | None = None,
    task: str | Callable[[Any, Any], Any] | None = None,
    quantized: Model = None,
    runtime: str | None = None,
    processor: str = "any",
    outputs: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    validation_data: Data = None,
    transform: Transform = None,
    mask: MaskFunction = None,
    progress: bool = True,
    resume: PathLike | None = None,
) -> Shipment:
    """Write the fastest ONNX file found that meets one target, and return the verdict on it.

    `task` says what `agreement` means. `max_drop` is of your `metric`, or else of top-1 accuracy on
    `(input, label)` batches. A float `model` is quantized here, unless its twin is `quantized`. One
    that is quantized already is its own truth. With no `runtime`, the installed ones compete.
    `outputs` names those to keep. The verdict is counted on the file, on samples that nothing else
    has seen: `validation_data`, or what 128 samples leave of `data`.
    """
    aim, path = Aim(agreement, output_sqnr, metric, max_drop, task), _writable(path)
    check_processor(processor)
    chosen, names = _runtimes(runtime), None if outputs is None else check_names("outputs", outputs)
    workspace = Workspace(model, None, mask, without_branches=True)
    given = (aim.inputs(x, transform, mask) for x in (data, validation_data))
    first, stream, validation = _batches(workspace, *given)
    if names is not None:
        pruned, names = only_outputs(workspace.reference(first), first, names)
        workspace = Workspace(pruned, None, mask, without_branches=True)

    def adopt(twin: Model) -> None:
        if twin is not None and names is not None:
            twin, _ = only_outputs(program_without_branches(twin, first), first, names)
        workspace.adopt(workspace.float_model if twin is None else twin)

    if not isinstance(quantized, TwinMaker):
        adopt(quantized)
    sides = [Side.JUDGE, Side.CHOOSE]
    with (
        workspace.loaded(stream, validation, None, sides, for_a_verdict=True),
        tempfile.TemporaryDirectory() as folder,
    ):
        workspace.samples.check_varied()
        if isinstance(quantized, TwinMaker):
            adopt(quantized.make([batch.load() for batch in workspace.samples.on(Side.FIT)]))
        elif quantized is not None:
            check_is_a_twin(workspace)
        check_has_fixed_ranges(workspace)
        files = Files(workspace, Path(folder, path.name), processor, dynamic_axes, names)
        journal = Journal(resume, workspace, processor=processor)
        search = Search(files, aim.target(workspace), journal, progress)
        if isinstance(quantized, TwinMaker):
            workspace.start, _ = calibrated(
                workspace, workspace.start, ["ranges"], None, journal, progress
            )
        best = search.run(chosen)
        _copy(best.path, path)
        if not best.integers and not best.has_failed:
            search.try_other_runtimes()
        return shipment_of(search, best, path, source_of(model))


class TwinMaker(NamedTuple):
    """As `quantized`: a toolkit that is to see only the samples to fit. Its ranges are refitted."""

    make: Callable[[list[Inputs]], Model]


def _runtimes(name: str | None) -> list[Runtime]:
    chosen = installed_runtimes() if name is None else [runtimes.named(name)]
    for runtime in chosen or [runtimes.named("onnxruntime")]:
        if runtime.session.device == "cpu":
            runtime.session.imported()
    return chosen


def _batches(
    workspace: Workspace, data: tuple[Data, Transform], validation: tuple[Data, Transform]
) -> tuple[Inputs, Data, Data]:
    """The first batch, and both sets. A model whose code fixes its batch gets single samples."""
    recordings = workspace.reference
    stream = batches(recordings.model, *data)
    stream = itertools.chain([first := next(stream)], stream)
    others = None if validation[0] is None else batches(recordings.model, *validation)
    check_is_batch_first(recordings(first), first)
    single = rows_of(first, [0])
    other_size = single if size_of(first) > 1 else rows_of(first, [0, 0])
    with ignoring(ExtractionError):  # The model may refuse that size.
        if not recordings.holds(recordings(first), other_size):
            recordings(single)
            return single, _singly(stream), others and _singly(others)
    return first, stream, others


def _singly(stream: Iterator[Inputs]) -> Iterator[Inputs]:
    return (rows_of(batch, [row]) for batch in stream for row in range(size_of(batch)))


def _writable(path: PathLike) -> Path:
    file = Path(path).expanduser()
    if file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise ExtractionError(f"Cannot write {str(file)!r}. Name a file in a writable folder.")
    return file


def _copy(source: Path, path: Path) -> None:
    """With its weights, if they are in a file beside it."""
    with replacing(path) as scratch:
        shutil.copytree(source.parent, scratch.parent, dirs_exist_ok=True)
