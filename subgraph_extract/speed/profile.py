"""One block's latency and memory."""

import copy
from typing import Any

import torch
from torch import Tensor

from ..extract.block import Block
from ..support.timing import peak_bytes, race


def profile(block: Block, x: Tensor, rounds: int = 7) -> dict[str, Any]:
    """A report's row. The backward pass is for the gradients of the input and the parameters."""
    trained = copy.deepcopy(block).requires_grad_()
    with torch.enable_grad():
        leaf = x.detach().clone().requires_grad_()
        y, wanted = trained(leaf), [leaf, *trained.parameters()]
    upstream = torch.ones_like(y)
    works = {
        "forward": lambda: block(x),
        "backward": lambda: torch.autograd.grad(y, wanted, upstream, retain_graph=True),
    }
    forward, backward = race(works, x.device, rounds).values()
    flops = block.layer.flops
    return {
        "name": block.layer.name,
        "input": tuple(x.shape),
        "forward_ms": forward.median * 1e3,
        "spread_ms": forward.spread * 1e3,
        "backward_ms": backward.median * 1e3,
        "gflop_s": flops and flops / forward.median / 1e9,
        "weight_mb": sum(tensor.nbytes for tensor in block.state_dict().values()) / 1e6,
        "peak_mb": peak_bytes(works["forward"], x.device) / 1e6,
    }
