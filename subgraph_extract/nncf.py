"""The ways in for NNCF's users: its extractor's signature, and a plug-in for its algorithms."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn

from .errors import ExtractionError, check_names
from .extract import extraction
from .extract.block import Block
from .frontends import nncf3
from .ir.find_quantizer import unrounded
from .ir.program import Program
from .support.memory import raise_if_out_of_memory
from .support.models import as_module, unwrap

__all__ = ["extract_model", "plugin"]


def extract_model(
    model: nn.Module, graph: Any, input_nodes: list[str], output_nodes: list[str]
) -> nn.Module:
    """NNCF 3's `extract_model`, for any region of an eager or FX model, as it is now."""
    return extraction.extract_model(
        _read_between(model, graph, input_nodes, output_nodes), input_nodes, output_nodes
    )


@contextlib.contextmanager
def plugin() -> Iterator[None]:
    """Make NNCF's fast bias correction extract through this library, transposed convs included."""
    backend, fx_backend, algorithm = _patch_points()
    measure, read = algorithm._get_bias_shift, functools.lru_cache(1)(_read_fx)

    def extract_from_fx(_: Any, transformer: Any, entering: Any, leaving: Any) -> Any:
        block = _for_bias_correction(lambda *_: read(transformer), [entering], [leaving])
        return _InATuple(block) if isinstance(block, Block) else block

    def extract(model: Any, graph: Any, inputs: list[Any], outputs: list[Any]) -> Any:
        return _for_bias_correction(functools.partial(_read_between, model, graph), inputs, outputs)

    def bias_shift(self: Any, model: Any, input_blob: Any, **others: Any) -> Any:
        if not isinstance(model, _WeightError):
            return measure(self, model, input_blob, **others)
        from nncf.tensor import Tensor as Wrapped

        return Wrapped(model.shift(input_blob))

    with (
        mock.patch.object(backend, "extract_model", extract),
        mock.patch.object(fx_backend, "extract_submodel", extract_from_fx),
        mock.patch.object(algorithm, "_get_bias_shift", bias_shift),
    ):
        yield


class _WeightError(nn.Module):
    """The mean error that quantizing a transposed convolution's weight causes.

    NNCF subtracts the block's response to a constant image from the float model's true mean. The
    two differ at the borders even without quantization, and a transposed convolution has much
    border. Here the float weight gets the same image, so that this part cancels.
    """

    def __init__(self, block: Block, float_weight: Tensor) -> None:
        super().__init__()
        self.block, self.float_weight = block, float_weight

    @torch.no_grad()
    def shift(self, image: Tensor) -> Tensor:
        exact = torch.func.functional_call(self.block, {"weight": self.float_weight}, image)
        return (exact - self.block(image)).transpose(0, 1).flatten(1).mean(1)


class _InATuple(nn.Sequential):
    """As an FX graph gives its result."""

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self[0](x),)


def _read_fx(transformer: Any) -> Program:
    """Its model stays as it is until all the biases are known."""
    return extraction.program_of(transformer._model)


def _read_between(model: nn.Module, graph: Any, inputs: list[str], outputs: list[str]) -> Program:
    ends = check_names("input_nodes", inputs), check_names("output_nodes", outputs)
    if isinstance(model, fx.GraphModule):  # NNCF's names are those of its nodes.
        return extraction.program_of(model, audited=True)
    return Program.of(nncf3.walk(unwrap(as_module(model)), graph, ends), None)


def _for_bias_correction(
    read: Callable[..., Program], inputs: list[Any], outputs: list[Any]
) -> Any:
    from nncf.common.logging import nncf_logger

    inputs, outputs = ([x if isinstance(x, str) else x[0] for x in e] for e in (inputs, outputs))
    try:
        region = read(inputs, outputs)
        block = extraction.extract_model(region, inputs, outputs)
        if not isinstance(block, Block):
            raise ExtractionError("it is not one layer and its batch norm.")
        if not block.op.transposed:
            return block
        return _WeightError(block, unrounded(region.matches[block.layer.name].weight))
    except ExtractionError as error:
        raise_if_out_of_memory(error)
        nncf_logger.warning(f"The bias of {inputs[0]!r} is not corrected: {error}")
        return None


def _patch_points() -> tuple[Any, Any, Any]:
    """The three private places in NNCF that the plug-in replaces."""
    import nncf

    try:
        from nncf.quantization.algorithms.fast_bias_correction import (
            algorithm,
            torch_backend,
            torch_fx_backend,
        )

        extracts = list(inspect.signature(torch_backend.extract_model).parameters)
        measures = list(inspect.signature(algorithm.FastBiasCorrection._get_bias_shift).parameters)
        fx_backend = torch_fx_backend.FXFastBiasCorrectionAlgoBackend
        submodels = list(inspect.signature(fx_backend.extract_submodel).parameters)
        wanted = "model graph input_nodes output_nodes model input_blob model_transformer input_id"
        if extracts + measures[1:3] + submodels[1:3] == wanted.split():
            return torch_backend, fx_backend, algorithm.FastBiasCorrection
    except (ImportError, AttributeError):
        pass
    raise ExtractionError(
        f"The plug-in does not fit the fast bias correction of NNCF {nncf.__version__}. "
        "It is tested with NNCF 3.4: install that, or quantize without the plug-in."
    )
