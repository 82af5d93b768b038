"""`hf:NAME_OR_FOLDER`: models of the transformers library, their inputs, and text for them."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..support.inputs import Spec
from ..support.models import is_a

TOKENS = 256
_LETTERS_PER_TOKEN, _SHORT_TEXT = 16, 2**20


def is_pretrained_model(model: nn.Module) -> bool:
    return is_a(model, "PreTrainedModel")


def load(name: str, /, **arguments: Any) -> nn.Module:
    """With its weights, in float32 unless told otherwise, and with no key-value cache."""
    library = _transformers()
    if arguments.pop("trust_remote_code", False):
        raise ExtractionError("hf: models run no remote code. Name a factory of your own instead.")
    config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    named = [getattr(library, kind, None) for kind in config.architectures or ()]
    kinds: Any = [
        x for x in named if isinstance(x, type) and issubclass(x, library.PreTrainedModel)
    ]
    arguments = {"dtype": torch.float32, "trust_remote_code": False, **arguments}
    model = (kinds[0] if kinds else library.AutoModel).from_pretrained(name, **arguments)
    model.config.use_cache = False
    if model.main_input_name == "pixel_values":
        model.pretrained_cfg = _image_facts(library, name, config)
    return model


def known_shape(model: Any) -> tuple[int, ...] | None:
    config = model.config
    if model.main_input_name == "input_ids":
        return 1, min(TOKENS, getattr(config, "max_position_embeddings", TOKENS))
    if model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
        return 1, config.num_mel_bins, 2 * config.max_source_positions
    return (1, 16000) if model.main_input_name == "input_values" else None


def spec(model: Any, shape: tuple[int, ...]) -> Spec:
    return Spec(shape, torch.int64 if model.main_input_name == "input_ids" else model.dtype)


def as_inputs(model: Any, x: Tensor) -> dict[str, Tensor]:
    """An encoder-decoder also needs the start of its output."""
    inputs = {model.main_input_name: x}
    if model.config.is_encoder_decoder and hasattr(model.config, "decoder_start_token_id"):
        start = model.config.decoder_start_token_id or 0
        ids = torch.full((len(x), 1), start, device=x.device)
        follows = model.main_input_name == "input_ids"
        inputs["decoder_input_ids"] = torch.cat([ids, x[:, :-1]], 1) if follows else ids
    return inputs


def token_runs(model: Any, path: Path, length: int, count: int) -> Tensor:
    """The text's tokens in rows of `length`, or in one shorter row.

    Of a long text, only enough pieces for `count` rows are tokenized, spread over all of it.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        name = model.config.name_or_path
        tokenizer = _transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except UnicodeDecodeError as error:
        raise ExtractionError(f"{path} is not UTF-8 text: {error.reason}. Save it so.") from error
    except (OSError, ValueError) as error:
        raise ExtractionError(f"Cannot turn {path} into tokens: {error}") from error
    options = {"add_special_tokens": False, "verbose": False}
    size = _LETTERS_PER_TOKEN * length
    if len(text) > max(count * size, _SHORT_TEXT):
        starts = (len(text) * number // count for number in range(count))
        rows = [tokenizer(text[n : n + size], **options)["input_ids"][1:] for n in starts]
        if whole := [row[:length] for row in rows if len(row) >= length]:
            return torch.tensor(whole)
    ids = torch.tensor(tokenizer(text, **options)["input_ids"])
    if len(ids) < 2:
        raise ExtractionError(f"{path} holds no text, or the model's folder has no tokenizer.")
    length = min(length, len(ids))
    return ids[: len(ids) // length * length].view(-1, length)


def _image_facts(library: Any, name: str, config: Any) -> dict[str, Any]:
    """In timm's terms."""
    side = getattr(config, "image_size", 224)
    side, facts = side if isinstance(side, int) else side[0], dict[str, Any]()
    with contextlib.suppress(OSError, ValueError):  # It has no image processor.
        saved = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
        size = dict(saved.get("size") or {})
        crop = dict(saved.get("crop_size") or {}) if saved.get("do_center_crop") else {}
        side = (
            crop.get("height") or size.get("height") or min(size.get("shortest_edge") or side, side)
        )
        facts = {"mean": saved.get("image_mean"), "std": saved.get("image_std")}
        facts["interpolation"] = "bilinear" if saved.get("resample") == 2 else "bicubic"
        facts["crop_mode"] = "center" if size.get("shortest_edge") else "squash"
        scaled = size.get("shortest_edge") or size.get("height") or side
        facts["crop_pct"] = saved.get("crop_pct") or (side / scaled if crop else 1.0)
    return {"input_size": (getattr(config, "num_channels", 3), side, side), **facts}


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ExtractionError(
            'hf: models need the `transformers` extra: pip install ".[transformers]".'
        ) from error
    return transformers
