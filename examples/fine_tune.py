"""Quantize a trained model, fine-tune its weights and ranges with your own loop, and ship it."""

import tempfile
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import subgraph_extract as se


def draw(count: int) -> tuple[Tensor, Tensor]:
    """Noisy pictures, each labelled by its strongest colour."""
    colours = torch.randn(count, 3)
    return colours[..., None, None] + torch.randn(count, 3, 16, 16), colours.argmax(1)


def train(model: nn.Module, rate: float, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for x, labels in map(draw, [64] * steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()


def main() -> tuple[float, float]:
    torch.manual_seed(0)
    body = nn.Conv2d(3, 64, 3, 2), nn.ReLU(), nn.Conv2d(64, 128, 3), nn.ReLU()
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 3))
    train(model, 2e-3, 60)

    data = draw(640)[0].split(32)
    quantized = se.quantize(model.eval(), data[:4], runtime="onnxruntime")
    train(quantized.requires_grad_(), 2e-4, 60)

    x, labels = draw(2000)

    def accuracy(scores: Tensor) -> float:
        return float((scores.argmax(1) == labels).float().mean())

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        print(se.ship(quantized, data, path, agreement=0.98, runtime="onnxruntime"))
        (scores,) = onnxruntime.InferenceSession(path).run(None, {"input": x.numpy()})
    trained, shipped = accuracy(quantized(x)), accuracy(torch.from_numpy(scores))
    print(f"Accuracy: {trained:.1%} as it was trained, and {shipped:.1%} from the file")
    return trained, shipped


if __name__ == "__main__":
    main()
