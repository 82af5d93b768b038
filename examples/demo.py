"""Takes a small encoder-decoder the whole way: quantize, cut up, blame, calibrate, ship, prove."""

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
    model, data = encoder_decoder(), [torch.randn(2, 3, 32, 32) for _ in range(8)]
    seven_bits = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    quantized = nncf.quantize(
        copy.deepcopy(model),
        nncf.Dataset(data),
        subset_size=len(data),
        advanced_parameters=seven_bits,
    )

    parity = se.verify(quantized, data[0], batchnorm="folded")
    print(f"\nEach block against the model\n{parity}")

    print("\nThe quantizers that hurt most")
    for row in se.sensitivity(model, quantized, data).rows[:3]:
        print(f"{row['share']:4.0%}  {row['name']}: {row['cause']}")

    better = se.calibrate(model, quantized, data, steps=["ranges", "scales", "rounding", "bias"])
    figures = "{output_sqnr_before:.1f} to {output_sqnr_after:.1f} dB, on {measured_on}"
    print(f"\nCalibration: {figures.format_map(better.calibration_report.summary)}")

    with tempfile.TemporaryDirectory() as folder:
        se.export_onnx(better, data[0], path := Path(folder, "model.onnx"))
        proof = se.verify_onnx(better, data[1], path)
    print(f"\nThe file in onnxruntime\n{proof}")
    return 0 if parity and proof else 1


if __name__ == "__main__":
    sys.exit(main())
