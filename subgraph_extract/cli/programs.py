"""Loads `.pt2` files. One that could run code is refused, unless the user trusts it.

`torch.export.load` unpickles objects, loads compiled libraries, evaluates sizes, imports the types
of containers, and pastes names into Python source. So a file is first held to what a plain program
has: tensors, torch's own operators, names, and arithmetic on sizes.
"""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn
from torch.export.passes import move_to_device_pass
from torch.export.pt2_archive import PT2ArchiveReader

from ..errors import ExtractionError

_INERT_RECORD = re.compile(
    r"archive_(format|version)|byteorder|\.data/\w+|extra/.*|data/\w+/(weight|tensor)_\d+"
)
_JSON_RECORD = re.compile(r"models/model\.json|data/(weights|constants)/model_\w+_config\.json")
_PICKLED_RECORD = re.compile(r"data/(weights|constants|sample_inputs)/model\.pt")

_OPERATOR = (
    r"torch\.ops\.(aten|prims|quantized_decomposed|torchao|torchvision)"
    r"\.(?!from_file\.|save\.)\w+\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(cond|wrap_with_autocast|wrap_with_set_grad_enabled)"
    r"|(_operator\.|math\.|torch\.sym_)[a-z_]+"  # torch's verifier knows which of these are pure.
)
_SIZE = (
    r"(Symbol\('[a-z]+\d+'|Float\('[-+.\de]+'|[A-Z][A-Za-z]*\("
    r"|[a-z]+=(True|False)|precision=|true|false|[-\d), ])++"
)
_PATH = r"[\w./@:+ -]*"
_PLAIN_TEXT = {
    "target": _OPERATOR,
    "expr_str": _SIZE,
    "path_name": r"(weight|tensor)_\d+",
    "context": r'[\w./", \[\]-]*',
    "as_string": r"[\w.,> -]*",
    **dict.fromkeys(["parameter_name", "buffer_name", "tensor_constant_name", "fqn"], _PATH),
    **dict.fromkeys(["type", "torch_version"], _PATH),
}
"""What a field of the JSON records may hold. Any other field holds one word."""


def load_program(path: Path, device: torch.device, allow_pickle: bool = False) -> nn.Module:
    if not path.is_file() or not zipfile.is_zipfile(path):
        raise ExtractionError(f"{path} is missing, truncated, or not from torch.export.save.")
    import torch.ao.quantization.fx._decomposed  # Defines the operators of converted PT2E models.

    try:
        with path.open("rb") as file:
            if not allow_pickle and (found := next(_code_in(file), None)):
                raise ExtractionError(
                    f"{path} holds {found}, and loading that can run code. "
                    "If you trust the file, pass --allow-pickle."
                )
            file.seek(0)
            program = torch.export.load(file)
        # The file's guards are Python source. Without them, torch still checks the inputs' shapes.
        return move_to_device_pass(program, device).module(check_guards=False)
    except ExtractionError:
        raise
    except Exception as error:
        raise ExtractionError(f"Cannot load {path} as an exported program: {error}") from error


def _code_in(file: IO[bytes]) -> Iterator[str]:
    """Describes each part of the archive that a plain program does not have."""
    if "version" in zipfile.ZipFile(file).namelist():
        yield "a program in the pickled format of torch 2.7"
    file.seek(0)
    archive = PT2ArchiveReader(file)
    if "archive_format" not in (records := archive.get_file_names()):
        raise ValueError("it is not from torch.export.save.")
    for record in records:
        if _JSON_RECORD.fullmatch(record):
            yield from _code_in_json(json.loads(archive.read_string(record)))
        elif _PICKLED_RECORD.fullmatch(record):
            if not _is_only_tensors(archive.read_bytes(record)):
                yield f"pickled objects in {record}"
        elif not _INERT_RECORD.fullmatch(record):
            yield f"the record {record!r}"


def _code_in_json(value: Any, field: str = "") -> Iterator[str]:
    if field == "guards_code" and _is_all_text(value, list):
        return  # They are never run.
    if field == "metadata" and _is_all_text(value, dict):
        return
    if field == "use_pickle" and value:
        yield "pickled weights"
    elif field in ("in_spec", "out_spec") and isinstance(value, str):
        yield from _code_in_json(json.loads(value))
    elif isinstance(value, dict):
        if field == "context":
            yield "a container whose type is imported"
        for key, item in value.items():
            yield from _code_in_json(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _code_in_json(item, field)
    elif isinstance(value, str) and not re.fullmatch(_PLAIN_TEXT.get(field, r"\w*"), value):
        yield f"{value[:80]!r} as its {field}"


def _is_all_text(value: Any, kind: type) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, kind) and all(isinstance(item, str) for item in items)


def _is_only_tensors(pickled: bytes) -> bool:
    """torch tries this too, and falls back on running the pickle."""
    try:
        if pickled:
            torch.load(io.BytesIO(pickled), weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True
