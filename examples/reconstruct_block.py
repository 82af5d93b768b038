"""Reconstruct a quantized residual block by gradient, scales included, and put it back."""

import copy

import nncf
import timm
import torch
import torch.nn.functional as F

import subgraph_extract as se

PATH = "layer2.0"


def main() -> tuple[float, float]:
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", zero_init_last=False).eval()
    data = [torch.randn(8, 3, 32, 32) for _ in range(16)]
    quantized = nncf.quantize(copy.deepcopy(model), nncf.Dataset(data), subset_size=len(data))
    weights = [q for q in se.trace(quantized, data[0]).quantizers.values() if q.role == "weight"]
    se.write_back(quantized, {q.name: q.grid.replace(bits=3) for q in weights})

    # The block learns to give the float block's output from the quantized model's input.
    inputs = [found[PATH][0] for found in se.capture(quantized, data[:12], [PATH])]
    targets = [found[PATH][1] for found in se.capture(model, data, [PATH])]
    block = se.extract_model(quantized, [PATH], [PATH], example_inputs=data[0]).requires_grad_()
    optimizer = torch.optim.Adam(block.parameters(), lr=1e-3)
    for _ in range(10):
        for x, y in zip(inputs, targets, strict=False):
            optimizer.zero_grad()
            F.mse_loss(block(x), y).backward()
            optimizer.step()

    def error_on_unseen_data() -> float:
        outputs = [found[PATH][1] for found in se.capture(quantized, data[12:], [PATH])]
        return F.mse_loss(torch.cat(outputs), torch.cat(targets[12:])).item()

    before = error_on_unseen_data()
    se.write_back(quantized, {PATH: block})
    print(f"Error of {PATH} in the model: {before:.3g} -> {(after := error_on_unseen_data()):.3g}")
    return before, after


if __name__ == "__main__":
    main()
