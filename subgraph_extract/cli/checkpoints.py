"""Reads weights as people save them, and writes NNCF checkpoints."""

from __future__ import annotations

import json
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import ExtractionError, quoted, suggest
from ..files import replacing
from ..support.models import plain_path
from .quantize import wrappable

FORMAT_VERSION = 1
_PREFERRED = ("state_dict", "model", "model_state_dict", "ema", "state_dict_ema", "model_ema")
_CONFIG_KEYS = ("nncf_config", "compression_config")


class Checkpoint(NamedTuple):
    path: Path
    state: Mapping[str, Any]
    nncf_config: Any


def read_tensors(path: Path, allow_pickle: bool = False) -> Any:
    """The content of a safetensors or `torch.save` file, on the CPU."""
    try:
        with path.open("rb") as file:
            head = file.read(9)
        if head[8:] == b"{":
            with safetensors.safe_open(path, "pt") as tensors:
                notes = tensors.metadata() or {}
            config = {key: json.loads(notes[key]) for key in _CONFIG_KEYS if key in notes}
            state = safetensors.torch.load_file(path)
            return (
                {"state_dict": state, "version": int(notes.get("version", 1)), **config}
                if config
                else state
            )
        return torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise ExtractionError(
                f"{path} holds pickled objects, and loading them runs code. If you trust the "
                "file, pass --allow-pickle."
            ) from error
        why = error.strerror if isinstance(error, OSError) and error.errno != 22 else None
        why = why or (str(error) if isinstance(error, ImportError | AttributeError) else None)
        raise ExtractionError(
            f"Cannot read {path}: {why or 'it is truncated, or not a file of tensors'}."
        ) from error


def read_checkpoint(path: Path, key: str | None, allow_pickle: bool) -> Checkpoint:
    content = read_tensors(path, allow_pickle)
    entries = dict(content) if isinstance(content, Mapping) else {}
    config = next((entries[name] for name in _CONFIG_KEYS if name in entries), None)
    if config is not None and isinstance(v := entries.get("version"), int) and v > FORMAT_VERSION:
        raise ExtractionError(
            f"{path} has format version {v}. Upgrade subgraph-extract to read it."
        )
    if key is None and (state := _as_state(content)) is not None:
        return Checkpoint(path, state, None)
    states = {name: state for name, value in entries.items() if (state := _as_state(value))}
    if not states:
        raise ExtractionError(f"{path} has no state_dict{f' under {key!r}' if key else ''}.")
    if key is None:
        key = next((name for name in _PREFERRED if name in states), next(iter(states)))
    if key not in states:
        raise ExtractionError(
            f"{path} has no weights under {key!r}. {suggest(key, map(str, states))}"
        )
    others = [name for name in states if name != key]
    choice = f" It also has {quoted(others)}: choose with --checkpoint-key." if others else ""
    print(f"Took the weights under {key!r} in {path}.{choice}", file=sys.stderr)
    return Checkpoint(path, states[key], config)


def restore(model: nn.Module, checkpoint: Checkpoint) -> nn.Module:
    """Load the weights into the model, after any quantizers that the checkpoint describes."""
    if checkpoint.nncf_config is not None:
        from nncf.torch import load_from_config

        try:
            model = load_from_config(wrappable(model), checkpoint.nncf_config)
        except Exception as error:
            raise ExtractionError(
                f"NNCF cannot apply the config in {checkpoint.path}: {error!r}"
            ) from error
    own = model.state_dict()
    names = {plain_path(name): name for name in own}
    state = {
        name if name in own else names.get(plain_path(name), name): value
        for name, value in checkpoint.state.items()
    }
    state = {name: value for name, value in state.items() if name in own or name != "n_averaged"}
    # Old files have no batch counters, and safetensors keeps one name of a tied tensor.
    loaded = {own[name].data_ptr() for name in state if isinstance(own.get(name), Tensor)}
    for name in own.keys() - state.keys():
        if name.endswith("num_batches_tracked") or (
            isinstance(own[name], Tensor) and own[name].numel() and own[name].data_ptr() in loaded
        ):
            del own[name]
    faults = {
        "Missing": [name for name in own if name not in state],
        "Unexpected": [name for name in state if name not in own],
    }
    try:
        if not any(faults.values()):
            model.load_state_dict(state, strict=False)
            return model
        details = "".join(
            f"\n  {kind} keys: {_some(keys)}" for kind, keys in faults.items() if keys
        )
    except RuntimeError as error:
        details = "".join(f"\n  {line.strip()}" for line in str(error).splitlines()[1:21])
    raise ExtractionError(f"{checkpoint.path} does not fit the model.{details}")


def write_checkpoint(model: nn.Module, path: Path) -> None:
    from nncf.torch import get_config

    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    config = json.dumps(get_config(model))
    with replacing(path) as scratch:
        if path.suffix == ".safetensors":
            notes = {"version": str(FORMAT_VERSION), "nncf_config": config}
            safetensors.torch.save_file(
                {k: v.contiguous().clone() for k, v in state.items()}, scratch, notes
            )
        else:
            torch.save(
                {"version": FORMAT_VERSION, "state_dict": state, "nncf_config": json.loads(config)},
                scratch,
            )


def _as_state(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, nn.Module):
        return value.state_dict()
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        return None
    plain = [item for name, item in value.items() if not name.endswith("_extra_state")]
    return value if plain and all(isinstance(item, Tensor) for item in plain) else None


def _some(keys: list[str]) -> str:
    return quoted(keys[:20]) + (f" and {len(keys) - 20} more" if len(keys) > 20 else "")
