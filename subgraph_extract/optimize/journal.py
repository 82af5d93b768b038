"""The folder in which a run keeps its finished work, so that it can go on after a stop."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..analysis.workspace import Workspace
from ..errors import ExtractionError
from ..ir.grid import Grid
from ..ir.program import Program
from ..support import ranks
from ..support.data import digest
from ..support.files import PathLike, write_whole
from ..support.models import device_of
from ..support.trees import map_leaves, tensors_in

_VERSION, _RUN = 3, "run.json"


class Journal:
    """Without a folder, it keeps nothing. Each file appears whole or not at all."""

    def __init__(self, folder: PathLike | None, workspace: Workspace, **options: Any) -> None:
        self.folder = None if folder is None else Path(folder).expanduser()
        self.device = device_of(workspace.quantized.model)
        self._scope = ""
        if self.folder is None:
            return
        route, batches = workspace.routes[0], workspace.samples.batches
        data = [digest([batch.side.name, batch.mask, batch.digests]) for batch in batches]
        run = {
            "version": _VERSION,
            "options": json.dumps(options, default=list),
            "model": [digest(_parts(x.program)) for x in (route.reference, route.quantized)],
            "data": sorted(x for each in ranks.gather(data) for x in each),
        }
        _check(self.folder, run)
        if ranks.gather(ranks.rank())[0] == ranks.rank():
            self.folder.mkdir(parents=True, exist_ok=True)
            write_whole(self.folder / _RUN, lambda file: file.write(json.dumps(run).encode()))

    def within(self, program: Program) -> Journal:
        """For work that starts from this placement of the model."""
        scoped = copy.copy(self)
        scoped._scope = ranks.gather(digest(_parts(program)))[0] if self.folder else ""
        return scoped

    def keep(self, key: str, work: Callable[[], Any]) -> Any:
        """The result of the work, which is done only once. It is JSON, with tensors and grids."""
        if self.folder is None:
            return work()
        path = self.folder / f"{digest([self._scope, key])[:16]}.safetensors"
        if all(ranks.gather(path.is_file())):
            return self._read(path)
        result, tensors = work(), dict[str, Tensor]()

        def encode(x: Tensor | Grid) -> Any:
            if isinstance(x, Grid):
                return {"$grid": vars(x) | {"source_inputs": None}}
            tensors[name := str(len(tensors))] = x.detach().cpu().contiguous().clone()
            return {"$tensor": name}

        notes = {"result": json.dumps(result, default=encode)}
        if ranks.rank() == 0:
            write_whole(path, lambda file: file.write(safetensors.torch.save(tensors, notes)))
        return result

    def _read(self, path: Path) -> Any:
        def decode(x: dict[str, Any]) -> Any:
            if "$tensor" in x:
                return file.get_tensor(x["$tensor"]).to(self.device, copy=True)
            return Grid(**x["$grid"]) if "$grid" in x else x

        try:
            with safetensors.safe_open(path, "pt") as file:
                return json.loads(file.metadata()["result"], object_hook=decode)
        except safetensors.SafetensorError as error:
            raise ExtractionError(f"{path} is damaged. Delete it, and run again.") from error


def _check(folder: Path, run: dict[str, Any]) -> None:
    if not (folder / _RUN).is_file():
        if folder.is_file() or any(folder.glob("[!.]*")):
            raise ExtractionError(f"{folder} holds something else. To resume, name a new folder.")
        return
    try:
        earlier = json.loads((folder / _RUN).read_bytes())
    except ValueError as error:
        raise ExtractionError(f"{folder / _RUN} is damaged. Name a new folder.") from error
    words = {"version": "another version", "model": "another model"}
    for key in (key for key in run if earlier.get(key) != run[key]):
        raise ExtractionError(
            f"{folder} is from a run with {words.get(key, f'other {key}')}, and cannot be "
            "resumed. Name a new folder, or delete that one."
        )


def _parts(program: Program) -> Iterator[Any]:
    for node in program.tape.nodes:
        yield node.name, node.kind, map_leaves((node.args, node.kwargs), _as_anywhere)
        yield from tensors_in(node.value) if node.op is None and not node.depends else ()
    for match in program.quantizers.values():
        yield (grid := match.quantizer.grid) and (grid.qmin, grid.qmax)


def _as_anywhere(argument: Any) -> Any:
    """A run may be resumed on another device."""
    return None if isinstance(argument, torch.device) else argument
