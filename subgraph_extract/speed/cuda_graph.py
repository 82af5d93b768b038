"""Records a function's kernels once, and replays them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..support.trees import map_tensors


class CapturedGraph:
    """For inputs of one shape. It records again for each setting of TF32, which a graph fixes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}

    def __call__(self, *inputs: Tensor) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return self._function(*inputs)
        backends: Any = torch.backends
        precision = backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
        if precision not in self._graphs:
            self._graphs[precision] = self._capture(inputs)
        graph, entries, result = self._graphs[precision]
        for entry, x in zip(entries, inputs, strict=True):
            entry.copy_(x)
        graph.replay()
        return map_tensors(result, Tensor.clone)

    @torch.inference_mode(False)
    def _capture(
        self, inputs: tuple[Tensor, ...]
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Any]:
        with torch.cuda.device(inputs[0].device), torch.no_grad():
            entries = [x.clone() for x in inputs]
            graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # cuDNN chooses its algorithm, which cannot be recorded.
                self._function(*entries)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph, stream=side):
                result = self._function(*entries)
        return graph, entries, result
