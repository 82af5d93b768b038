"""Train one quantized block against its float twin, with early stopping, and write it back."""

import copy

import nncf
import torch
import torch.nn.functional as F
from nncf.quantization.advanced_parameters import QuantizationParameters
from torch.func import functional_call

import subgraph_extract as se

from .models import encoder_decoder

NAME, PATIENCE = "middle.0", 5


def main() -> tuple[float, float]:
    torch.manual_seed(0)
    data = [torch.randn(8, 3, 32, 32) for _ in range(16)]
    model = encoder_decoder()
    four_bits = QuantizationParameters(num_bits=4, per_channel=True)
    quantized = nncf.quantize(
        copy.deepcopy(model),
        nncf.Dataset(data),
        subset_size=len(data),
        target_device=nncf.TargetDevice.NPU,
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            weights_quantization_params=four_bits
        ),
    )

    # The block learns to give the float layer's output from the quantized model's input.
    inputs = [found[NAME][0] for found in se.capture(quantized, data, [NAME])]
    targets = [found[NAME][1] for found in se.capture(model, data, [NAME])]
    pairs = list(zip(inputs, targets, strict=True))
    training, validation = pairs[:12], pairs[12:]
    block = se.extract_layers(quantized, data[0])[NAME].requires_grad_()
    snap = block.layer.grid.snap

    def loss(batches):
        rounded = {"weight": snap(block.weight)}  # Gradients pass straight through the rounding.
        return sum(F.mse_loss(functional_call(block, rounded, x), y) for x, y in batches) / len(
            batches
        )

    optimizer = torch.optim.Adam(block.parameters(), lr=3e-4)
    first = best = loss(validation).item()
    best_state, waited = copy.deepcopy(block.state_dict()), 0
    for _ in range(100):
        for pair in training:
            optimizer.zero_grad()
            loss([pair]).backward()
            optimizer.step()
        if (score := loss(validation).item()) < best:
            best, best_state, waited = score, copy.deepcopy(block.state_dict()), 0
        elif (waited := waited + 1) == PATIENCE:
            break

    block.load_state_dict(best_state)
    block.requires_grad_(False).weight.copy_(snap(block.weight))
    se.write_back(quantized, {NAME: block})

    outputs = [found[NAME][1] for found in se.capture(quantized, data[12:], [NAME])]
    last = F.mse_loss(torch.cat(outputs), torch.cat(targets[12:])).item()
    print(f"Error of {NAME} in the model, on the validation batches: {first:.3g} -> {last:.3g}")
    return first, last


if __name__ == "__main__":
    main()
