"""Bugs that several runtimes have."""

from .onnx_rewrites import pad_pools_apart
from .processors import unsign_weights
from .runtime import KnownBug

FOR_ANY_PROCESSOR = 'write the file with export_onnx, for processor="any"'

SATURATION = KnownBug(
    "saturation, as this processor has no VNNI and its kernels overflow on 8-bit weights",
    unsign_weights,
    FOR_ANY_PROCESSOR,
)
CEIL_MODE = KnownBug(
    "an average pool with ceil_mode, whose last window the runtime counts wrongly", pad_pools_apart
)
