"""`save` and `load`: reads weights as people save them, and writes our checkpoints."""

import contextlib
import itertools
import json
import sys
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import ExtractionError, quoted, suggest
from ..ir.graph_model import GraphModel
from ..support.data import digest
from ..support.files import PathLike, write_whole
from ..support.inputs import Inputs, Model
from ..support.memory import raise_if_out_of_memory
from ..support.models import clone, device_of, is_wrapped_by_nncf, plain_path
from ..support.state import grad_mode, keep_rng, under
from .extraction import source_of
from .nncf_models import compress, with_quantizers
from .placement import History
from .saved_graphs import Example, fit_graph, graph_of
from .tensor_files import CHECKSUM, CONFIG_KEYS, read_tensors

FORMAT_VERSION = 4
"""A file has the lowest that it needs: 1 for NNCF's config, 2 for packed weights, 3 for a graph,
and 4 for one that gives Python numbers."""
HISTORY = "history"
GRAPH = "graph"
"""In place of NNCF's config, so that earlier releases get as far as the version."""
PACKED = "int4_group_size"
"""NNCF has no config for packed weights, so this key says how to make their hooks again."""
_PREFERRED = ("state_dict", "model", "model_state_dict", "ema", "state_dict_ema", "model_ema")


class Checkpoint(NamedTuple):
    path: Path
    state: Mapping[str, Any]
    nncf_config: Any

    @property
    def group_size(self) -> int | None:
        return self.nncf_config.get(PACKED) if isinstance(self.nncf_config, Mapping) else None


def read_checkpoint(
    path: Path, key: str | None, allow_pickle: bool, quiet: bool = False
) -> Checkpoint:
    content = read_tensors(path, allow_pickle)
    entries = dict(content) if isinstance(content, Mapping) else {}
    configs = [entries[name] for name in CONFIG_KEYS if name in entries]
    configs += [x for x in entries.values() if isinstance(x, Mapping) and "compression_state" in x]
    config = configs[0] if configs else None
    if config is not None and isinstance(v := entries.get("version"), int) and v > FORMAT_VERSION:
        raise ExtractionError(
            f"{path} has format version {v}. Upgrade subgraph-extract to read it."
        )
    if (stored := entries.get(CHECKSUM)) and stored != _checksum(entries.get("state_dict"), config):
        raise ExtractionError(
            f"{path} is damaged or was edited: its checksum does not match. Save the model again."
        )
    if key is None and (state := _as_state(content)) is not None:
        return Checkpoint(path, state, None)
    if config is not None and entries.get("state_dict") == {}:  # A graph need have no tensor.
        return Checkpoint(path, {}, config)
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
    if not quiet:
        print(f"Took the weights under {key!r} in {path}.{choice}", file=sys.stderr)
    return Checkpoint(path, states[key], config)


def restore(model: nn.Module, checkpoint: Checkpoint, example: Example) -> nn.Module:
    """Load the weights into the model, after any quantizers that the checkpoint describes."""
    config = checkpoint.nncf_config if isinstance(checkpoint.nncf_config, Mapping) else {}
    model = (_restore_graph if GRAPH in config else _restore_weights)(model, checkpoint, example)
    if HISTORY in config:
        History.from_json(config[HISTORY]).attach_to(model)
    return model


def _restore_weights(model: nn.Module, checkpoint: Checkpoint, example: Example) -> nn.Module:
    if checkpoint.group_size is not None:
        if (inputs := example()) is None:
            raise ExtractionError(f"{checkpoint.path} holds packed weights: pass example_inputs.")
        model = compress(model, inputs, checkpoint.group_size)
    elif checkpoint.nncf_config is not None:
        try:
            model = with_quantizers(model, checkpoint.nncf_config)
        except Exception as error:
            raise ExtractionError(
                f"NNCF cannot apply the config in {checkpoint.path}: {error!r}"
            ) from error
    own = model.state_dict()
    state = _under_own_names(checkpoint.state, own)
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


def _restore_graph(model: nn.Module, checkpoint: Checkpoint, example: Example) -> GraphModel:
    fault = "cannot be loaded"
    try:
        graph = GraphModel.from_json(checkpoint.nncf_config[GRAPH], checkpoint.state)
        fault = "does not fit the model"
        return fit_graph(model, graph, example)
    except Exception as error:
        raise_if_out_of_memory(error)
        if isinstance(error, ExtractionError):
            raise ExtractionError(f"{checkpoint.path} {fault}. {error}") from error
        # Its parts are allowed, but make no sense together.
        raise ExtractionError(f"The graph in {checkpoint.path} is damaged: {error!r}") from error


def _under_own_names(state: Mapping[str, Any], own: dict[str, Any]) -> Any:
    """Without wrappers' parts, or a prefix that all the keys have. Modules' versions are kept."""
    names = {plain_path(name): name for name in own}
    given = {key: plain_path(key) for key in state if key in own or key != "n_averaged"}
    columns = zip(*(path.split(".")[:-1] for path in given.values()), strict=False)
    shared = [parts[0] for parts in itertools.takewhile(lambda x: len(set(x)) == 1, columns)]
    prefixes = ["".join(f"{part}." for part in shared[:count]) for count in range(len(shared) + 1)]
    prefix = max(prefixes, key=lambda p: sum(x.removeprefix(p) in names for x in given.values()))
    result: Any = OrderedDict()
    for key, path in given.items():
        name = key if key in own and not prefix else names.get(path.removeprefix(prefix), key)
        result[name] = state[key]
    result._metadata = dict(getattr(own, "_metadata", {}))
    for path, facts in getattr(state, "_metadata", {}).items():
        result._metadata[f"{plain_path(path)}.".removeprefix(prefix).rstrip(".")] = facts
    return result


def write_checkpoint(
    model: nn.Module,
    path: Path,
    group_size: int | None = None,
    example: Any = None,
    pickled: bool = True,
) -> None:
    """By `torch.save` if `pickled`, unless the name or a graph asks for safetensors."""
    version, described = (2, {PACKED: group_size}) if group_size else (1, _nncf_config(model))
    if described is None:
        model, pickled = graph_of(model, example), False
        described = {GRAPH: (graph := model.to_json())}
        version = 4 if "numbers" in graph["tape"] else 3
    if (history := History.of(model)) != History():
        described = {**described, HISTORY: history.to_json()}
    state, config = {k: x.cpu() for k, x in model.state_dict().items()}, json.dumps(described)
    checksum = {CHECKSUM: _checksum(state, json.loads(config))}
    if path.suffix == ".safetensors" or not pickled:
        notes = {"version": str(version), "nncf_config": config, **checksum}
        tensors = {name: tensor.contiguous().clone() for name, tensor in state.items()}
        write_whole(path, lambda file: file.write(safetensors.torch.save(tensors, notes)))
    else:
        content = {"version": version, "state_dict": state, "nncf_config": json.loads(config)}
        write_whole(path, lambda file: torch.save(content | checksum, file))


def _checksum(state: Any, config: Any) -> str:
    parts: list[Any] = [json.dumps(config, default=repr)]
    for name, tensor in sorted((_as_state(state) or {}).items()):
        parts += [f"{name} {tensor.dtype} {list(tensor.shape)}", tensor]
    return digest(parts)


def _nncf_config(model: nn.Module) -> Any:
    """`None` unless NNCF can describe the model. It cannot with packed weights."""
    if is_wrapped_by_nncf(model):
        from nncf import InternalError
        from nncf.torch import get_config

        with contextlib.suppress(InternalError):
            return get_config(model)
    return None


def _as_state(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, nn.Module):
        return value.state_dict()
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        return None
    plain = [item for name, item in value.items() if not name.endswith("_extra_state")]
    return value if plain and all(isinstance(item, Tensor) for item in plain) else None


def _some(keys: list[str]) -> str:
    return quoted(keys[:20]) + (f" and {len(keys) - 20} more" if len(keys) > 20 else "")


@under(grad_mode(False), keep_rng)
def save(model: Model, path: PathLike, *, example_inputs: Inputs = None) -> None:
    """As safetensors, whatever the name. It needs `example_inputs` only for a model that is not
    NNCF's or exported, and that none of our calls returned.
    """
    write_checkpoint(source_of(model), Path(path), example=example_inputs, pickled=False)


@under(grad_mode(False), keep_rng)
def load(float_model: Model, path: PathLike, *, example_inputs: Inputs = None) -> nn.Module:
    """The model that was saved, on the float model's device. That gives only the architecture.

    `example_inputs` are only for a model that takes objects of your own or refuses made-up
    values, and for the packed weights that the command line's `int4` writes.
    """
    architecture = source_of(float_model)
    checkpoint = read_checkpoint(Path(path), None, allow_pickle=False, quiet=True)
    model = restore(clone(architecture), checkpoint, lambda: example_inputs)
    device = device_of(architecture)
    return (model.to(device) if device else model).eval()
