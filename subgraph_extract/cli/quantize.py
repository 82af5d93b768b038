"""Post-training quantization by NNCF, in the settings that the command line offers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..errors import ExtractionError, first_line
from ..extract.nncf_models import wrappable
from ..support.models import clone


def quantize(
    model: nn.Module,
    batches: Any,
    scheme: str,
    model_type: Any = None,
    preset: Any = None,
    **settings: Any,
) -> nn.Module:
    """A copy with 8-bit activations, and weights of 8 bits ("int8") or 4 ("w4a8") per channel."""
    import nncf
    from nncf.quantization.advanced_parameters import QuantizationParameters

    advanced = nncf.AdvancedQuantizationParameters(
        disable_bias_correction=True, batchwise_statistics=False, **settings
    )
    device = nncf.TargetDevice.ANY
    if scheme == "w4a8":
        advanced.weights_quantization_params = QuantizationParameters(num_bits=4, per_channel=True)
        device = nncf.TargetDevice.NPU
    options = {
        "subset_size": len(batches),
        "target_device": device,
        "model_type": model_type,
        "preset": preset,
        "advanced_parameters": advanced,
    }
    try:
        return nncf.quantize(wrappable(clone(model)), nncf.Dataset(batches), **options)
    except Exception as error:
        raise ExtractionError(f"NNCF cannot quantize this model: {error!r}") from error


def quantize_for_runtimes(model: nn.Module, batches: Any, scheme: str) -> nn.Module:
    """Activations may be asymmetric, and a model with layer norms gets SmoothQuant.

    Ranges are the true extremes, to be clipped by the step "ranges". NNCF's own are the means of
    each sample's extremes, which erase what only some samples have.
    """
    import nncf
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    is_transformer = any(
        type(x).__name__.endswith(("LayerNorm", "RMSNorm")) for x in model.modules()
    )
    extremes = {"activations_range_estimator_params": RangeEstimatorParametersSet.MINMAX}
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    return quantize(model, batches, scheme, kind, nncf.QuantizationPreset.MIXED, **extremes)


@contextlib.contextmanager
def explaining_missing_nvcc() -> Iterator[None]:
    """NNCF compiles its CUDA kernels when a quantizer first runs, deep inside any other call."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not (type(cause).__name__ == "InstallationError" and "nvcc" in str(cause)):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        detail = f" ({first_line(cause.__cause__)})" if cause.__cause__ else ""
        raise ExtractionError(
            f"NNCF's quantizers need nvcc to run on CUDA, and compiling them failed{detail}. "
            "Install the CUDA toolkit with nvcc on the PATH, or use --device cpu."
        ) from error
