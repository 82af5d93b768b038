"""Ships a small untrained network for an accuracy, and runs the file."""

import sys
import tempfile
from pathlib import Path

import onnxruntime
import torch
from torch import nn

import subgraph_extract as se


def unit(inputs: int, outputs: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def main(width: int = 64) -> int:
    torch.manual_seed(0)
    body = unit(3, width, 2), unit(width, 2 * width, 1), unit(2 * width, 2 * width, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 10)
    model, data = nn.Sequential(*body, *head).eval(), torch.randn(320, 3, 32, 32).split(32)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        print(report := se.ship(model, data, path, output_sqnr=30, runtime="onnxruntime"))
        (scores,) = onnxruntime.InferenceSession(path).run(None, {"input": data[0].numpy()})
    print(f"\nThe file gives scores of shape {scores.shape}.")
    return 0 if report else 1


if __name__ == "__main__":
    sys.exit(main())
