"""Block-wise reconstruction: each stage learns its rounding and its ranges, against float."""

import copy
import random

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import subgraph_extract as se


def error(region: nn.Module, inputs: tuple[Tensor, ...], target: Tensor | tuple) -> Tensor:
    outputs = region(*inputs)
    if isinstance(target, Tensor):
        return F.mse_loss(outputs, target)
    return torch.stack(list(map(F.mse_loss, outputs, target))).sum()


def reconstruct(
    model: nn.Module, quantized: nn.Module, data: list[Tensor], steps: int
) -> nn.Module:
    """Gradients pass straight through each quantizer, so a weight learns which way to round."""
    stages = se.blockwise(model, quantized, data)
    for _, region, batches in stages:
        start, before = copy.deepcopy(region.state_dict()), error(region, *batches[0])
        tensors = region.requires_grad_().parameters()
        groups = [{"params": x, "lr": 0.01 * float(x.detach().abs().mean())} for x in tensors]
        optimizer = torch.optim.Adam(groups)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for number in random.choices(range(1, len(batches)), k=steps):
            optimizer.zero_grad()
            error(region, *batches[number]).backward()
            optimizer.step()
            schedule.step()
        if error(region, *batches[0]) > before:  # That batch was held out.
            region.load_state_dict(start)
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
