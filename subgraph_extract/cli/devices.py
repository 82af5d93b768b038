"""The names that people give to devices."""

from __future__ import annotations

import os
import re

import torch

from ..errors import ExtractionError


def resolve_device(name: str) -> torch.device:
    """Under `torchrun`, "cuda" and "auto" are the GPU of the local rank."""
    count, name = torch.cuda.device_count(), name.strip().lower()
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cuda|(?:cuda:)?([0-9]{1,3})", name)):
        raise ExtractionError(f"No device {name!r}. Say cpu, cuda, cuda:1, 0 or auto.")
    index = int(match[1] or os.environ.get("LOCAL_RANK", 0))
    if index >= count:
        raise ExtractionError(
            f"The device {name!r} needs CUDA, and torch sees {count or 'no'} GPU here. "
            "Use --device cpu or --device auto."
        )
    return torch.device("cuda", index)
