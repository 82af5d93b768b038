"""Writes blocks as files that load without this library, and their manifest."""

import argparse
import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass
from tqdm import tqdm

from ..deploy.torch_export import capture_program
from ..extract.block import Block
from ..extract.extraction import program_of
from ..ir.program import Program
from ..ir.selection import select
from ..report import Report, Row
from ..support.files import replacing, write_whole
from ..support.inputs import Model, Spec
from ..support.trees import tensors_in
from .job import Job
from .paths import MANIFEST, check_free


class Item(NamedTuple):
    """A module to write, inputs to run it on, and what the manifest says of it."""

    module: nn.Module
    example: tuple[Tensor, ...]
    facts: Row


def block_item(block: Block) -> Item:
    layer = block.layer
    example = Spec(layer.input_shape or (), block.weight.dtype).sample(None)
    facts = {"kind": layer.kind, **_shapes(example, layer.output_shape)}
    facts |= {"bits": layer.grid and layer.grid.bits, "has_batchnorm": layer.has_batchnorm}
    return Item(block, (example,), facts | {"note": layer.note})


def region_item(region: Any, entering: Any, leaving: Any) -> Item:
    if isinstance(region, Block):
        return block_item(region)
    inputs, outputs = tensors_in(entering), tensors_in(leaving)
    facts = {"kind": "region", **_shapes(inputs[0], tuple(outputs[0].shape))}
    note = f"{', '.join(region.input_names)} -> {', '.join(region.output_names)}"
    return Item(region, tuple(inputs), facts | {"bits": None, "has_batchnorm": None, "note": note})


def _shapes(x: Tensor, output_shape: Any) -> Row:
    dtype = str(x.dtype).removeprefix("torch.")
    return {"input_shape": tuple(x.shape), "output_shape": output_shape, "dtype": dtype}


def write_modules(
    items: dict[str, Item], skipped: dict[str, str], options: argparse.Namespace
) -> Report:
    """No file appears until all are complete, and the manifest comes last."""
    folder = options.output
    files = dict(zip(items, _file_names(items, options.format), strict=True))
    for file in files.values():
        check_free(folder / file, options.overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    write: Any = write_program
    if options.format == "onnx":
        from ..deploy.onnx_file import export_onnx as write
    with contextlib.ExitStack() as stack:
        manifest = stack.enter_context(replacing(folder / MANIFEST))
        for name, item in tqdm(items.items(), "Writing", unit="file", disable=None):
            write(item.module, item.example, stack.enter_context(replacing(folder / files[name])))
        rows = [{"name": name, "file": files[name], **item.facts} for name, item in items.items()]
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


def in_its_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_onnx(model: Model, job: Job, **settings: Any) -> None:
    """With the model's own names for the inputs and outputs."""
    from ..deploy.onnx_file import export_onnx

    example, options = job.example, job.options
    whole = select(program := program_of(model, example), [""], [""])
    inputs = list(whole.inputs)
    export_onnx(
        model,
        example,
        in_its_folder(options.output),
        input_names=inputs,
        output_names=[f"{name}_out" if name in inputs else name for name in whole.outputs],
        dynamic_axes=dynamic_axes(program, job) or None,
        runtime=options.runtime,
        processor=options.processor,
        **settings,
    )


def dynamic_axes(program: Program, job: Job) -> dict[str, dict[int, str]]:
    """The first input's axes are also those of the same size in the others, such as its mask."""
    found: dict[str, dict[int, str]] = {}
    axes, first = job.dynamic_axes, tensors_in(job.example)[0].shape
    for name, node in select(program, [""], [""]).inputs.items():
        shape, prefix = node.shape or (), "decoder_" if name.startswith("decoder_") else ""
        for axis, label in axes.items():
            places = axis + len(shape) - len(first), axis
            for place in [x for x in places if 0 <= x < len(shape) and shape[x] == first[axis]][:1]:
                found.setdefault(name, {})[place] = prefix + label
    return found


def _file_names(names: Iterable[str], suffix: str) -> list[str]:
    """Plain names that differ even where the file system ignores case."""
    taken: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^A-Za-z0-9_.@-]|^[.-]|\.(?=\.)", "_", name)[:120] or "model"
        while stem.lower() in taken:
            stem = f"{stem[:120]}~{len(taken)}"
        taken[stem.lower()] = f"{stem}.{suffix}"
    return list(taken.values())
