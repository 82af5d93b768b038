"""Bugs that several runtimes have, and the experiments that show them."""

from __future__ import annotations

from .onnx_rewrites import pad_pools_apart
from .processors import unsign_weights
from .runtime import KnownBug

OUR_FILES = "write the file with export_onnx, for this runtime"
FOR_ANY_PROCESSOR = 'Write the file with export_onnx, for processor="any"'

SATURATION = KnownBug(
    "saturation: this processor has no VNNI, so its kernels overflow on 8-bit weights. "
    f"{FOR_ANY_PROCESSOR}",
    unsign_weights,
)
CEIL_MODE = KnownBug(
    f"an average pool with ceil_mode, whose last window the runtime counts wrongly: {OUR_FILES}",
    pad_pools_apart,
)
