"""Cut layers and regions out of PyTorch models, quantized or not, exactly or not at all."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import ExtractionError, GuardError
from .released import register_old_modules

if TYPE_CHECKING:
    from . import nncf
    from .analysis.capture import capture
    from .analysis.compare import compare
    from .analysis.sensitivity import sensitivity
    from .analysis.verify import verify
    from .deploy.onnx_file import export_onnx
    from .deploy.verify_onnx import verify_onnx
    from .extract.block import Block
    from .extract.checkpoints import load, save
    from .extract.extraction import Graph, extract_layers, extract_model, trace
    from .extract.fold import fold_batchnorm
    from .extract.place import place
    from .extract.sync import convert_sync_batchnorm, revert_sync_batchnorm
    from .extract.write_back import write_back
    from .ir.grid import Grid
    from .ir.layers import Layer
    from .ir.quantizers import Quantizer
    from .optimize.allocate import allocate_bits
    from .optimize.blockwise import blockwise
    from .optimize.calibrate import calibrate
    from .optimize.quantize import quantize
    from .optimize.recover import recover
    from .optimize.retarget import retarget
    from .optimize.ship import ship
    from .report import Report
    from .speed.accelerate import accelerate
    from .speed.profile import profile

__all__ = [
    "Block",
    "ExtractionError",
    "Graph",
    "Grid",
    "GuardError",
    "Layer",
    "Quantizer",
    "Report",
    "accelerate",
    "allocate_bits",
    "blockwise",
    "calibrate",
    "capture",
    "compare",
    "convert_sync_batchnorm",
    "export_onnx",
    "extract_layers",
    "extract_model",
    "fold_batchnorm",
    "load",
    "nncf",
    "place",
    "profile",
    "quantize",
    "recover",
    "retarget",
    "revert_sync_batchnorm",
    "save",
    "sensitivity",
    "ship",
    "trace",
    "verify",
    "verify_onnx",
    "write_back",
]

# Names load on first use, so that the command line's help does not wait for torch.
_HOMES = {
    "analysis.capture": "capture",
    "analysis.compare": "compare",
    "analysis.sensitivity": "sensitivity",
    "analysis.verify": "verify",
    "deploy.onnx_file": "export_onnx",
    "deploy.verify_onnx": "verify_onnx",
    "extract.block": "Block",
    "extract.extraction": "Graph extract_layers extract_model trace",
    "extract.fold": "fold_batchnorm",
    "extract.place": "place",
    "extract.checkpoints": "load save",
    "extract.sync": "convert_sync_batchnorm revert_sync_batchnorm",
    "extract.write_back": "write_back",
    "ir.grid": "Grid",
    "ir.layers": "Layer",
    "ir.quantizers": "Quantizer",
    "optimize.allocate": "allocate_bits",
    "optimize.blockwise": "blockwise",
    "optimize.calibrate": "calibrate",
    "optimize.quantize": "quantize",
    "optimize.recover": "recover",
    "optimize.retarget": "retarget",
    "optimize.ship": "ship",
    "report": "Report",
    "speed.accelerate": "accelerate",
    "speed.profile": "profile",
}

register_old_modules()


def __getattr__(name: str) -> Any:
    if name == "nncf":
        return importlib.import_module(".nncf", __name__)
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f".{home}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
