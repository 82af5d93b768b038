"""Reads a config file, and builds the objects that it names."""

import importlib
import importlib.util
import inspect
import json
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import yaml

from ..errors import ExtractionError, suggest

SECTIONS = ("model", "dataset", "dataloader")
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**20, 10_000, 32
_TOO_LARGE = f"it is past the limit of {MAX_VALUES:,} values, {MAX_DEPTH} deep"
_GUESSED_TYPES = (":int", ":float", ":bool", ":timestamp")
_TEXTUAL_ARGUMENT = re.compile(r"type|root|path|name|\w+_(root|path|dir|folder|file|name)")


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, and refuses a key that is given twice."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen and name != "<<":
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {name!r}")
            seen.add(name)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def read_config(path: Path, textual: Collection[str]) -> dict[str, Any]:
    """The values of the `textual` keys are names or paths, however much they look like numbers."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        text = raw.decode(json.detect_encoding(raw))
        config = json.loads(text) if path.suffix.lower() == ".json" else _load_yaml(text, textual)
        _check_size(
            config,
            lambda x: [*x.values()] if isinstance(x, dict) else x if isinstance(x, list) else [],
        )
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ExtractionError(
            f"Cannot read the config {path}: {' '.join(str(error).split())}"
        ) from error
    if not isinstance(config, dict):
        raise ExtractionError(f"The config {path} must be a mapping, with keys such as `model`.")
    return {str(key).replace("-", "_"): value for key, value in config.items()}


def _load_yaml(text: str, textual: Collection[str]) -> Any:
    """Aliases can make a short file stand for a huge one, so its size is checked unbuilt."""

    def parts(node: Any) -> list[Any]:
        if isinstance(node, yaml.MappingNode):
            return [value for _, value in node.value]
        return node.value if isinstance(node, yaml.SequenceNode) else []

    depth = 0
    for count, event in enumerate(yaml.parse(text, _Loader)):  # It stops early on a huge file.
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if count > 3 * MAX_VALUES or depth > 2 * MAX_DEPTH:
            raise ValueError(_TOO_LARGE)
    loader = _Loader(text)
    root = loader.get_single_node()
    _check_size(root, parts)
    _keep_text(root, lambda key: key.replace("-", "_") in textual)
    return root and loader.construct_document(root)


def _keep_text(node: Any, is_textual: Callable[[str], Any]) -> None:
    def as_text(value: Any) -> Any:
        if isinstance(value, yaml.SequenceNode):
            return yaml.SequenceNode(value.tag, [as_text(item) for item in value.value])
        if isinstance(value, yaml.ScalarNode) and value.tag.endswith(_GUESSED_TYPES):
            return yaml.ScalarNode("tag:yaml.org,2002:str", value.value)
        return value

    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _keep_text(item, _TEXTUAL_ARGUMENT.fullmatch)
    elif isinstance(node, yaml.MappingNode):
        for position, (key, value) in enumerate(node.value):
            _keep_text(value, is_textual if key.value == "<<" else _TEXTUAL_ARGUMENT.fullmatch)
            if is_textual(str(key.value)):
                node.value[position] = key, as_text(value)


def _check_size(root: Any, parts: Callable[[Any], list[Any]]) -> None:
    pending, count = [(root, 0)], 0
    while pending:
        value, depth = pending.pop()
        if (count := count + 1) > MAX_VALUES or depth > MAX_DEPTH:
            raise ValueError(_TOO_LARGE)
        pending += [(part, depth + 1) for part in parts(value)]


def split(section: str, spec: Any, default: str | None = None) -> tuple[str, dict[str, Any]]:
    """A section's `type`, and its arguments. An argument that has a `type` is built."""
    spec = {"type": spec} if isinstance(spec, str) else spec
    if not isinstance(spec, dict) or not isinstance(kind := spec.get("type", default), str):
        raise ExtractionError(f"`{section}` in the config needs a `type`, beside its arguments.")
    return kind, {str(key): _built(value) for key, value in spec.items() if key != "type"}


def _built(value: Any) -> Any:
    if isinstance(value, dict) and "type" in value:
        kind, arguments = split(str(value["type"]), value)
        return construct(kind, locate(kind), arguments)
    return [_built(item) for item in value] if isinstance(value, list) else value


def construct(name: str, factory: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    try:
        return factory(**arguments)
    except ExtractionError:
        raise
    except Exception as error:
        known = _parameters(factory)
        if unknown := next((key for key in arguments if known and key not in known), None):
            raise ExtractionError(
                f"Unknown key {unknown!r} for {name}. {suggest(unknown, known)}"
            ) from error
        raise ExtractionError(f"Building {name} raised {type(error).__name__}: {error}") from error


def _parameters(factory: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return []
    return [] if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else list(parameters)


def locate(name: str) -> Any:
    """Import `package.module:name`, `package.module.name` or `file.py:name`."""
    home, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not home or not attribute or name.endswith(".py"):
        raise ExtractionError(
            f"{name!r} names nothing to build. Say timm:NAME, torchvision:NAME, "
            "package.module:factory, file.py:factory or model.pt2."
        )
    try:
        found = _import(home)
    except Exception as error:
        raise ExtractionError(f"Cannot import {home!r}: {type(error).__name__}: {error}") from error
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = (known for known in dir(found) if not known.startswith("_"))
            raise ExtractionError(f"{home!r} has no {part!r}. {suggest(part, public)}")
        found = getattr(found, part)
    return found


def _import(home: str) -> Any:
    """As Python would: a module may be in the working folder, and a file imports its neighbours."""
    path = Path(home).resolve() if home.endswith(".py") else None
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    if path is None:
        return importlib.import_module(home)
    taken = getattr(sys.modules.get(path.stem), "__file__", str(path)) != str(path)
    spec = importlib.util.spec_from_file_location(f"_{path.stem}_" if taken else path.stem, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
