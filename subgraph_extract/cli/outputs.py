"""Writes blocks as files that load without this library, and their manifest."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export.passes import move_to_device_pass
from tqdm import tqdm

from ..errors import ExtractionError
from ..export.program import capture_program
from ..files import replacing, write_whole
from ..modules.block import Block
from ..report import Report
from ..support.inputs import Spec

MANIFEST = "manifest.json"


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse before the work, rather than after it."""
    if path.is_dir():
        raise ExtractionError(f"{path} is a folder. Name a file.")
    if os.path.lexists(path) and not overwrite:
        raise ExtractionError(
            f"{path} exists. Pass --overwrite to replace it, or name another place."
        )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ExtractionError(f"Cannot write {path}: {folder} is not a writable folder.")


def write_blocks(
    blocks: dict[str, Block], skipped: dict[str, str], options: argparse.Namespace
) -> Report:
    """No file appears until all are complete, and the manifest comes last."""
    folder, rows = options.output, []
    files = dict(zip(blocks, _file_names(blocks, options.format), strict=True))
    for file in files.values():
        check_free(folder / file, options.overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        manifest = stack.enter_context(replacing(folder / MANIFEST))
        for name, block in tqdm(blocks.items(), "Writing", unit="block", disable=None):
            scratch, layer = stack.enter_context(replacing(folder / files[name])), block.layer
            example = Spec(layer.input_shape or (), block.weight.dtype).sample(None)
            if options.format == "onnx":
                from ..export.onnx_file import export_onnx

                export_onnx(block.cpu(), example, scratch)
            else:
                write_program(block.cpu(), example, scratch)
            facts = {
                "kind": layer.kind,
                "input_shape": layer.input_shape,
                "output_shape": layer.output_shape,
            }
            facts |= {
                "dtype": str(example.dtype).removeprefix("torch."),
                "bits": layer.grid and layer.grid.bits,
            }
            rows.append(
                {
                    "name": name,
                    "file": files[name],
                    **facts,
                    "has_batchnorm": layer.has_batchnorm,
                    "note": layer.note,
                }
            )
        report = Report(rows, skipped, format=options.format, batchnorm=options.batchnorm)
        manifest.write_text(report.to_json(), encoding="utf-8")
    return report


def write_program(module: nn.Module, example: Any, path: Path) -> None:
    """For the CPU, wherever the module is, so that the file loads on any machine."""
    program = capture_program(module, example if isinstance(example, tuple) else (example,))
    program.example_inputs = None  # They can be far larger than the weights.
    if any(tensor.device.type != "cpu" for tensor in module.state_dict().values()):
        program = move_to_device_pass(program, "cpu")
    write_whole(path, lambda file: torch.export.save(program, file))


def _file_names(names: Iterable[str], suffix: str) -> list[str]:
    """Plain names that differ even where the file system ignores case."""
    taken: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^A-Za-z0-9_.@-]|^[.-]|\.(?=\.)", "_", name)[:120]
        while stem.lower() in taken:
            stem = f"{stem[:120]}~{len(taken)}"
        taken[stem.lower()] = f"{stem}.{suffix}"
    return list(taken.values())
