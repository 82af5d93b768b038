"""Quantize a small encoder-decoder with NNCF, cut it into blocks, and prove them equal."""

import sys

import nncf
import torch

import subgraph_extract as se

from .models import encoder_decoder


def main() -> int:
    torch.manual_seed(0)
    data = [torch.randn(1, 3, 32, 32) for _ in range(8)]
    model = nncf.quantize(encoder_decoder(), nncf.Dataset(data), subset_size=len(data))

    graph = se.trace(model, data[0])
    print(f"\nLayers\n{graph}")
    reports = {mode: se.verify(graph, data[1], batchnorm=mode) for mode in ("frozen", "folded")}
    for mode, report in reports.items():
        print(f"\nParity, with the batch norms {mode}\n{report}")
    return 0 if all(report.ok for report in reports.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
