"""Block-wise reconstruction: each stage learns its rounding and its ranges, against float."""

import random

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import subgraph_extract as se


def reconstruct(
    model: nn.Module, quantized: nn.Module, data: list[Tensor], steps: int
) -> nn.Module:
    """Gradients pass straight through each quantizer, so a weight learns which way to round."""
    stages = se.blockwise(model, quantized, data)
    for stage in stages:
        tensors = stage.region.requires_grad_().parameters()
        groups = [{"params": x, "lr": 0.01 * float(x.detach().abs().mean())} for x in tensors]
        optimizer = torch.optim.Adam(groups)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for inputs, target in random.choices(stage.batches, k=steps):
            optimizer.zero_grad()
            F.mse_loss(stage.region(*inputs), target).backward()
            optimizer.step()
            schedule.step()
    return stages.model


def main() -> tuple[float, float]:
    torch.manual_seed(0), random.seed(0)
    model = timm.create_model("test_resnet", zero_init_last=False).eval()
    *data, unseen = torch.randn(17, 8, 3, 32, 32)
    quantized = se.quantize(model, data, runtime="openvino")
    weights = [q for q in se.trace(quantized, data[0]).quantizers.values() if q.role == "weight"]
    se.write_back(quantized, {q.name: q.grid.replace(bits=3) for q in weights})

    better = reconstruct(model, quantized, data, steps=60)
    before, after = (F.mse_loss(x(unseen), model(unseen)).item() for x in (quantized, better))
    print(f"Error of the outputs with 3-bit weights: {before:.3g} -> {after:.3g}")
    return before, after


if __name__ == "__main__":
    main()
