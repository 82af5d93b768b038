"""Takes a small encoder-decoder the whole way: quantize, retarget, recover, export and prove."""

import copy
import sys
import tempfile
from pathlib import Path

import nncf
import torch

import subgraph_extract as se

from .models import encoder_decoder


def main() -> int:
    torch.manual_seed(0)
    model, data = encoder_decoder(), [torch.randn(2, 3, 32, 32) for _ in range(48)]
    quantized = nncf.quantize(copy.deepcopy(model), nncf.Dataset(data), subset_size=len(data))

    placed = se.retarget(model, quantized, data, runtime="onnxruntime", timed=False)
    print(f"\nThe quantizers, where onnxruntime fuses them\n{placed.retarget_report}")

    goal = round(placed.retarget_report.summary["output_sqnr_after"] + 1)
    better = se.recover(model, placed, data, output_sqnr=goal, runtime="onnxruntime")
    print(f"\nRecovering {goal} dB\n{better.recovery_report}")

    with tempfile.TemporaryDirectory() as folder:
        se.export_onnx(better, data[0], path := Path(folder, "model.onnx"), runtime="onnxruntime")
        proof = se.verify_onnx(better, data[1], path, float_model=model)
    print(f"\nThe file, {'proved' if proof else 'NOT proved'} in onnxruntime\n{proof}")
    return 0 if proof and better.recovery_report.summary["reached"] else 1


if __name__ == "__main__":
    sys.exit(main())
