"""How the time of each step, and the memory of `blockwise`, grow with depth."""

import functools
import gc
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

import subgraph_extract as se
from subgraph_extract.analysis.samples import Side
from subgraph_extract.analysis.workspace import Workspace
from subgraph_extract.cli.quantize import quantize
from subgraph_extract.deploy import runtimes
from subgraph_extract.optimize.widening import Widening
from subgraph_extract.support.timing import peak_bytes

from . import common

MOST_GROWTH, MOST_MEMORY_GROWTH, WIDTH = 15, 1.01, 8


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    parser = common.parser(__doc__)
    parser.add_argument("--layers", type=int, default=100, help="in the smaller model")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    args, rows = parser.parse_args(argv), []
    few = 2 if args.quick else args.layers
    for kind in args.kinds[:1] if args.quick else args.kinds:
        small, large = (works(kind, count) for count in (few, 10 * few))
        for name in small:
            seconds = [
                min(timed(x[name]) for _ in range(1 if args.quick else 3)) for x in (small, large)
            ]
            row = {"name": f"{kind}: {name}", "seconds": seconds[0], "ten_times": seconds[1]}
            rows.append(row | {"growth": seconds[1] / seconds[0]})
            print(rows[-1], file=sys.stderr)
    is_linear = all(row["growth"] <= MOST_GROWTH for row in rows)
    sizes = [activation_bytes(count) / 1e6 for count in (few, 10 * few)]
    memory = {"name": "blockwise", "activations_mb": sizes[0], "ten_times": sizes[1]}
    is_flat = sizes[1] <= MOST_MEMORY_GROWTH * sizes[0]
    reports = {
        "scaling": se.Report(rows, layers=few, linear=is_linear),
        "memory": se.Report([memory], flat=is_flat),
    }
    common.publish("scaling", reports, args)
    return 0 if (is_linear and is_flat) or args.quick else 1


def activation_bytes(layers: int) -> int:
    """Of `blockwise`: its peak on large images, less that on tiny ones, which is the weights'."""
    model = nn.Sequential(*(Unit(True) for _ in range(layers))).eval()

    def peak(size: int) -> int:
        data = [torch.randn(4, WIDTH, size, size) for _ in range(8)]
        work = functools.partial(go_through, model, by_hand(model, data), data)
        return peak_bytes(work, data[0].device)

    return peak(64) - peak(1)


def go_through(model: nn.Module, quantized: nn.Module, data: list[Tensor]) -> None:
    for stage in se.blockwise(model, quantized, data, progress=False):
        stage.region(*stage.batches[0][0])


def timed(work: Callable[[], Any]) -> float:
    gc.collect()
    with warnings.catch_warnings(action="ignore"):
        return common.timed(work)[1]


def works(kind: str, layers: int) -> dict[str, Callable[[], Any]]:
    torch.manual_seed(0)
    model = nn.Sequential(*(Unit(kind != "plain") for _ in range(layers))).eval()
    data = [torch.randn(4, WIDTH, 4, 4) for _ in range(2)]
    quantized = KINDS[kind](model, data)
    found = se.trace(quantized, data[0]).quantizers
    grids = {name: x.grid for name, x in found.items() if x.role == "activation"}
    place, given = functools.partial(se.place, quantized, data[0]), (model, quantized, data)
    added = dict.fromkeys(se.extract_layers(quantized, data[0]), next(iter(grids.values())))
    return {
        "place, switching off": lambda: place(dict.fromkeys(grids)),
        "place, widening": lambda: place({k: x.replace(bits=16) for k, x in grids.items()}),
        "place, adding": lambda: place(added),
        "recover's ranking": lambda: rank(*given),
        "retarget": lambda: se.retarget(*given, runtime="onnxruntime", timed=False, progress=False),
        "blockwise": lambda: go_through(*given),
        "calibrate": lambda: se.calibrate(*given, progress=False),
    }


def rank(model: nn.Module, quantized: nn.Module, data: list[Tensor]) -> None:
    workspace = Workspace(model, quantized)
    with workspace.loaded(data, None, None, [Side.JUDGE]):
        Widening(workspace, workspace.start, runtimes.named("openvino").fusion)


class Unit(nn.Module):
    """Without the shortcut, gradients vanish in a deep model."""

    def __init__(self, has_shortcut: bool) -> None:
        super().__init__()
        self.entry, self.conv, self.has_shortcut = (
            nn.Identity(),
            nn.Conv2d(WIDTH, WIDTH, 1),
            has_shortcut,
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv(self.entry(x)).tanh()
        return torch.lerp(x, y, 0.01) if self.has_shortcut else y


class Rounder(nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale))
        self.register_buffer("zero", torch.zeros((), dtype=torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero, -128, 127)


def by_hand(model: nn.Module, data: list[Tensor]) -> nn.Module:
    result = nn.Sequential(*(Unit(unit.has_shortcut) for unit in model)).eval()
    result.load_state_dict(model.state_dict())
    for unit in result:
        unit.entry = Rounder(0.03)
        register_parametrization(unit.conv, "weight", Rounder(0.006))
    return result


def by_pt2e(model: nn.Module, data: list[Tensor]) -> nn.Module:
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    prepared = quantize_pt2e.prepare_pt2e(
        torch.export.export(model, (data[0],)).module(), quantizer
    )
    prepared(data[0])
    return quantize_pt2e.convert_pt2e(prepared)


KINDS = {
    "modules": by_hand,
    "plain": by_hand,
    "nncf": lambda model, data: quantize(model, data, "int8"),
    "pt2e": by_pt2e,
}

if __name__ == "__main__":
    sys.exit(main())
