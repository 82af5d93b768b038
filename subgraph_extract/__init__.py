"""Cut layers and regions out of PyTorch models, quantized or not, exactly or not at all."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import ExtractionError, GuardError
from .released import answer_to_old_paths

if TYPE_CHECKING:
    from . import nncf
    from .analysis.capture import capture
    from .analysis.compare import compare
    from .analysis.sensitivity import sensitivity
    from .analysis.verify import verify
    from .calibration.calibrate import calibrate
    from .editing.write_back import write_back
    from .export.onnx_file import export_onnx
    from .extraction import Graph, extract_layers, extract_model, trace
    from .matching.layers import Layer
    from .matching.quantizers import Quantizer
    from .modules.block import Block
    from .placement.place import place
    from .proof.verify_onnx import verify_onnx
    from .quantizers.grid import Grid
    from .report import Report
    from .saving.save_load import load, save
    from .speed.accelerate import accelerate
    from .transforms.fold import fold_batchnorm
    from .transforms.sync import convert_sync_batchnorm, revert_sync_batchnorm
    from .tuning.allocate import allocate_bits
    from .tuning.recover import recover
    from .tuning.retarget import retarget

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
    "recover",
    "retarget",
    "revert_sync_batchnorm",
    "save",
    "sensitivity",
    "trace",
    "verify",
    "verify_onnx",
    "write_back",
]

# Names load on first use, so that the command line's help does not wait for torch.
_HOMES = {
    "analysis.sensitivity": ["sensitivity"],
    "tuning.allocate": ["allocate_bits"],
    "calibration.calibrate": ["calibrate"],
    "analysis.capture": ["capture"],
    "analysis.compare": ["compare"],
    "editing.write_back": ["write_back"],
    "export.onnx_file": ["export_onnx"],
    "proof.verify_onnx": ["verify_onnx"],
    "extraction": ["Graph", "extract_layers", "extract_model", "trace"],
    "quantizers.grid": ["Grid"],
    "matching.layers": ["Layer"],
    "matching.quantizers": ["Quantizer"],
    "modules.block": ["Block"],
    "analysis.verify": ["verify"],
    "placement.place": ["place"],
    "saving.save_load": ["load", "save"],
    "tuning.recover": ["recover"],
    "tuning.retarget": ["retarget"],
    "report": ["Report"],
    "speed.accelerate": ["accelerate"],
    "transforms.fold": ["fold_batchnorm"],
    "transforms.sync": ["convert_sync_batchnorm", "revert_sync_batchnorm"],
}


answer_to_old_paths()


def __getattr__(name: str) -> Any:
    if name == "nncf":
        return importlib.import_module(".nncf", __name__)
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f".{home}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
