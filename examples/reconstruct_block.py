"""Block-wise reconstruction: each stage learns its rounding and its ranges, against float."""

import random
from collections.abc import Sequence

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import subgraph_extract as se


def train(region: nn.Module, batches: Sequence, steps: int) -> None:
    """Gradients pass straight through each quantizer, so a weight learns which way to round."""
    start = {name: x.detach() for name, x in region.named_parameters()}
    moves = {name: torch.zeros_like(x, requires_grad=True) for name, x in start.items()}

    def moved() -> dict[str, Tensor]:
        return {name: x + channel_sizes(x) * moves[name] for name, x in start.items()}

    def error(inputs: tuple[Tensor, ...], target: Tensor | tuple) -> Tensor:
        y = torch.func.functional_call(region, moved(), inputs)
        pairs = [(y, target)] if isinstance(target, Tensor) else zip(y, target, strict=True)
        return torch.stack([F.mse_loss(a, b) / b.square().mean() for a, b in pairs]).mean()

    before = error(*batches[0]).item()  # Held out, unless it is the only batch.
    optimizer = torch.optim.Adam(moves.values(), 0.03 * min(before, 0.25) ** 0.5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for number in random.choices(range(1, len(batches)) or [0], k=steps):
        optimizer.zero_grad()
        error(*batches[number]).backward()
        optimizer.step()
        schedule.step()
    if error(*batches[0]) < before:
        region.load_state_dict(moved(), strict=False)


def channel_sizes(x: Tensor) -> Tensor:
    """Channels differ by orders of magnitude, so each moves in steps of its own size."""
    return x.abs().mean(tuple(range(1, x.dim())), keepdim=True) if x.dim() > 1 else x.abs()


@torch.enable_grad()
def reconstruct(model: nn.Module, quantized: nn.Module, data: list, steps: int) -> nn.Module:
    stages = se.blockwise(model, quantized, data)
    for stage in stages:
        train(stage.region, stage.batches, steps)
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
