"""Every path of a command is resolved and checked here, before any work."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import ExtractionError

MANIFEST = "manifest.json"
_INPUTS = ("config", "checkpoint", "quantized", "data", "validation_data", "baseline")
_WEIGHTS = ("--checkpoint", "--quantized", "MODEL")
_SECTION_KEYS = ("root", "path", "checkpoint_path")


def path(text: str) -> Path:
    """As a flag's type. A shell leaves `~` alone in `--flag=~/x`, and in a config."""
    if not text.strip() or "\0" in text:
        raise argparse.ArgumentTypeError("the path is empty, as an unset variable would leave it")
    return Path(_expanded(text))


def check_paths(options: argparse.Namespace) -> None:
    inputs = dict(_inputs(options))
    for flag in _INPUTS:
        if (given := inputs.get(f"--{flag.replace('_', '-')}")) and not given.exists():
            link = f": it is a link to {given.readlink()}" if given.is_symlink() else ""
            raise ExtractionError(
                f"{given} does not exist{link}. Check --{flag.replace('_', '-')}."
            )
    outputs = list(_outputs(options))
    for number, output in enumerate(outputs):
        for flag, given in inputs.items():
            if _is_same(output, given) or (flag in _WEIGHTS and _is_part(output, given)):
                raise ExtractionError(
                    f"{output} is an input, as {flag}, and is never replaced. Name another file."
                )
        if any(_is_same(output, other) for other in outputs[:number]):
            raise ExtractionError(f"{output} is named for two outputs. Give each its own file.")
        check_free(output, options.overwrite)
    if folder := getattr(options, "resume", None):
        if any(folder.resolve() in (x.resolve(), *x.resolve().parents) for x in outputs):
            raise ExtractionError("--resume needs a folder of its own. Put the outputs elsewhere.")
        check_free(folder / "run.json", overwrite=True)


def check_free(output: Path, overwrite: bool) -> None:
    if output.is_dir():
        raise ExtractionError(f"{output} is a folder. Name a file.")
    if os.path.lexists(output) and not overwrite:
        raise ExtractionError(
            f"{output} exists. Pass --overwrite to replace it, or name another place."
        )
    folder = next(parent for parent in output.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ExtractionError(f"Cannot write {output}: {folder} is not a writable folder.")


def _inputs(options: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    """It also expands `~` where a path is part of another value."""
    for flag in _INPUTS:
        if given := getattr(options, flag, None):
            yield f"--{flag.replace('_', '-')}", given
    for name, section in options.sections.items():
        for key in _SECTION_KEYS if isinstance(section, dict) else ():
            if isinstance(section.get(key), str):
                section[key] = _expanded(section[key])
                yield f"the {name}'s {key}", Path(section[key])
    if options.model is not None:
        prefix = "hf:" if options.model.startswith("hf:") else ""
        rest = _expanded(options.model.removeprefix(prefix))
        options.model = prefix + rest
        yield "MODEL", Path(rest.rpartition(":")[0] if ".py:" in rest else rest)


def _outputs(options: argparse.Namespace) -> Iterator[Path]:
    if getattr(options, "output", None):
        yield options.output / MANIFEST if options.command == "extract" else options.output
        if options.command in ("export", "ship"):
            yield Path(f"{options.output}.data")
    if getattr(options, "html", None):
        yield options.html


def _expanded(text: str) -> str:
    return os.path.expanduser(text)  # noqa: PTH111  Path's own raises for an unknown user.


def _is_same(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def _is_part(output: Path, weights: Path) -> bool:
    """Of weights that are a folder, or an index of shards."""
    is_index = weights.name.endswith(".index.json")
    is_weights = output.is_file() and output.suffix in (".safetensors", ".bin", ".json")
    return is_weights and _is_same(output.parent, weights.parent if is_index else weights)
