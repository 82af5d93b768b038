"""What the library is measured beside: NNCF's own extractor, and the runtimes."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import subgraph_extract as se
from subgraph_extract.deploy import runtimes
from subgraph_extract.support.devices import may_saturate

RUNTIMES = {name: runtimes.named(name).session for name in ("onnxruntime", "openvino")}


def nncf_extract(model: nn.Module, x: Tensor) -> dict[str, nn.Module]:
    """Build NNCF's graph, and extract each layer with its batch norm. Keyed by weight's owner."""
    from nncf.torch.function_hook.extractor import extract_model
    from nncf.torch.function_hook.nncf_graph.nncf_graph_builder import build_nncf_graph
    from nncf.torch.model_graph_manager import get_const_node

    graph, modules = build_nncf_graph(model, x), {}
    for node in graph.get_nodes_by_types(["conv2d", "linear"]):
        norms = [user for user in graph.get_next_nodes(node) if user.node_type == "batch_norm"]
        name = get_const_node(node, 1, graph).node_name.removesuffix(".weight")
        modules[name] = extract_model(model, graph, [node.node_name], [[*norms, node][0].node_name])
    return modules


class _Side(nn.Module):
    """Blocks side by side, because an export takes a second however little it holds."""

    def __init__(self, blocks: list[se.Block]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(block(x) for block, x in zip(self.blocks, inputs, strict=True))


def in_runtime(
    name: str, blocks: list[se.Block], inputs: list[Tensor]
) -> Callable[[], list[Tensor]]:
    """A call that runs all the blocks, on the CPU."""

    with tempfile.TemporaryDirectory() as folder:
        se.export_onnx(_Side(blocks), tuple(inputs), path := Path(folder, "blocks.onnx"))
        session = RUNTIMES[name](path, torch.get_num_threads(), [x.shape for x in inputs])
    return functools.partial(session.run, [x.cpu().contiguous() for x in inputs])


def quantize_static(path: Path, data: list[Tensor]) -> Path:
    """By onnxruntime's own tool, with the settings that it advises for this processor."""
    from onnxruntime import quantization

    name = runtimes.named("onnxruntime").session(path).inputs[0][0]

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{name: x.cpu().numpy()} for x in data])

        def get_next(self) -> dict | None:
            return next(self.feeds, None)

    options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": may_saturate()}
    result = path.with_name("static.onnx")
    quantization.quantize_static(path, result, Reader(), per_channel=True, **options)
    return result


def nncf_for_openvino(path: Path, data: list[Tensor], is_transformer: bool) -> Path:
    """By NNCF's own back end for OpenVINO, with its defaults."""
    import nncf
    import openvino

    samples = nncf.Dataset([x.cpu().numpy() for batch in data for x in batch.split(1)])
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    model = nncf.quantize(openvino.convert_model(path), samples, model_type=kind)
    openvino.save_model(model, result := path.with_name("nncf.xml"), compress_to_fp16=False)
    return result


def dynamic_files(path: Path) -> dict[str, Path]:
    titles = {False: "quantize_dynamic", True: "quantize_dynamic, per channel"}
    return {title: quantize_dynamic(path, per_channel) for per_channel, title in titles.items()}


def quantize_dynamic(path: Path, per_channel: bool) -> Path:
    import onnx
    from onnxruntime import quantization

    model, result = onnx.load(path), path.with_name(f"dynamic{per_channel}.onnx")
    del model.graph.value_info[:]  # It transposes weights, and then trips on their old shapes.
    quantization.quantize_dynamic(
        model, result, per_channel=per_channel, reduce_range=may_saturate()
    )
    return result
