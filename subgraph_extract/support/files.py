"""Writes a file whole or not at all."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..errors import ExtractionError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A scratch path, whose file becomes `path` if the block ends without an error.

    Any file that is written beside it moves too, and first. Each is on the disk before it moves.
    """
    target = Path(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
            scratch = Path(folder, target.name)
            yield scratch
            files = [*set(Path(folder).iterdir()) - {scratch}, scratch]
            for file in files:
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
            for file in files:
                file.replace(target.with_name(file.name))
    except OSError as error:
        raise ExtractionError(
            f"Cannot write {str(target)!r}: {error.strerror}. "
            "Name a file in a writable folder, on a disk with room."
        ) from error


def write_whole(path: PathLike, serialize: Callable[[io.BytesIO], Any]) -> None:
    """By way of memory, because torch's writers abort the process when the disk is full."""
    serialize(content := io.BytesIO())
    with replacing(path) as scratch:
        scratch.write_bytes(content.getbuffer())
