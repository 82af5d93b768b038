"""Reads files of tensors, without running code from them."""

import argparse
import enum
import json
import pickle
import pkgutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ..errors import ExtractionError

CONFIG_KEYS = ("nncf_config", "compression_config")
CHECKSUM = "content_sha256"
_TRUST = "If you trust the file, pass --allow-pickle."
_IN_FOLDER = ("*.safetensors.index.json", "*.bin.index.json", "*.safetensors", "pytorch_model.bin")


def read_tensors(path: Path, allow_pickle: bool = False, remedy: str = _TRUST) -> Any:
    """The content of a safetensors or `torch.save` file, or of its shards, on the CPU."""
    try:
        if path.is_dir():
            return read_tensors(_file_in(path), allow_pickle)
        if path.name.endswith(".index.json"):
            return _shards(path, allow_pickle)
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            return _safetensors(path)
        with torch.serialization.safe_globals(_harmless_types(path)):
            return torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except ExtractionError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "safe_globals" in str(error):
            raise ExtractionError(
                f"{path} holds pickled objects, and loading them runs code. {remedy}"
            ) from error
        why = error.strerror if isinstance(error, OSError) and error.errno != 22 else None
        why = why or (str(error) if isinstance(error, ImportError | AttributeError) else None)
        raise ExtractionError(
            f"Cannot read {path}: {why or 'it is truncated, or not a file of tensors'}."
        ) from error


def _file_in(folder: Path) -> Path:
    for pattern in _IN_FOLDER:
        if len(found := list(folder.glob(pattern))) == 1:
            return found[0]
    raise ExtractionError(
        f"{folder} has neither an index of shards nor a single file of weights. Name the file."
    )


def _shards(index: Path, allow_pickle: bool) -> dict[str, Any]:
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    if any(Path(name).name != name or name.endswith(".index.json") for name in names):
        raise ExtractionError(f"{index} must name only files of tensors in its own folder.")
    shards = (read_tensors(index.with_name(name), allow_pickle) for name in names)
    return {key: tensor for shard in shards for key, tensor in shard.items()}


def _safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as tensors:
        notes = tensors.metadata() or {}
    config = {key: json.loads(notes[key]) for key in CONFIG_KEYS if key in notes}
    state = safetensors.torch.load_file(path)
    if not config:
        return state
    version = int(notes.get("version", 1))
    return {"state_dict": state, "version": version, CHECKSUM: notes.get(CHECKSUM), **config}


def _harmless_types(path: Path) -> list[Any]:
    """What trainers save beside weights: their flags, NumPy's values, and NNCF's enums."""
    dtypes = {type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"}
    types: list[Any] = [argparse.Namespace, np.ndarray, np.dtype, *dtypes]
    for maker in (np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]):
        name = maker.__name__  # type: ignore[union-attr]
        types += [(maker, f"numpy.{core}.multiarray.{name}") for core in ("core", "_core")]
    if zipfile.is_zipfile(path):
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
            if name.startswith("nncf.") and isinstance(
                found := pkgutil.resolve_name(name), enum.EnumType
            ):
                types.append(found)
    return types
