"""`hf:NAME_OR_FOLDER`: models of the transformers library, and the inputs that they are served."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..errors import ExtractionError
from ..support.inputs import Spec
from ..support.models import is_a

TOKENS = 256


def is_pretrained_model(model: nn.Module) -> bool:
    return is_a(model, "PreTrainedModel")


def takes_tokens(model: nn.Module) -> bool:
    return is_pretrained_model(model) and model.main_input_name == "input_ids"


def is_text_encoder(model: Any) -> bool:
    """It is served padded batches of whole texts, where a decoder continues a run of tokens."""
    return takes_tokens(model) and (model.config.is_encoder_decoder or not model.can_generate())


def has_token_types(model: Any) -> bool:
    return takes(model, "token_type_ids") and getattr(model.config, "type_vocab_size", 0) > 1


def takes(model: nn.Module, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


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
    return model


def tokenizer_of(model: Any) -> Any:
    name = model.config.name_or_path
    try:
        tokenizer = _transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ExtractionError(f"Cannot load the tokenizer of {name}: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # Made up, for want of its files.
        raise ExtractionError(f"{name} has no tokenizer. Save one there with save_pretrained.")
    return tokenizer


class ImageProcessor:
    """Turns images into a batch, as the model's own processor does."""

    def __init__(self, model: nn.Module, processor: Any) -> None:
        self.model, self.processor = model, processor

    @classmethod
    def of(cls, model: Any) -> ImageProcessor | None:
        if not is_pretrained_model(model) or model.main_input_name != "pixel_values":
            return None
        library, name = _transformers(), model.config.name_or_path
        try:
            return cls(
                model, library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            )
        except OSError:  # It was saved without one.
            return None

    def __call__(self, images: Sequence[Any], keep_size: bool = False) -> dict[str, Tensor]:
        steps = ("do_resize", "do_center_crop") if keep_size else ()
        skipped = {step: False for step in steps if getattr(self.processor, step, False)}
        batch = self.processor(list(images), return_tensors="pt", **skipped)
        return {name: x for name, x in batch.items() if takes(self.model, name)}


def known_shape(model: Any) -> tuple[int, ...] | None:
    config = model.config
    if model.main_input_name == "input_ids":
        return 1, min(TOKENS, longest_text(model))
    if model.main_input_name == "pixel_values":
        size, channels = getattr(config, "image_size", 224), getattr(config, "num_channels", 3)
        height, width = (size, size) if isinstance(size, int) else size
        if process := ImageProcessor.of(model):
            blank = Image.new("L" if channels == 1 else "RGB", (width, height))
            return tuple(process([blank])["pixel_values"].shape)
        return 1, channels, height, width
    if model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
        return 1, config.num_mel_bins, 2 * config.max_source_positions
    return (1, 16000) if model.main_input_name == "input_values" else None


def longest_text(model: Any) -> int:
    """In tokens. RoBERTa and its kin count positions from past the padding index."""
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    tables = (x for name, x in model.named_modules() if name.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return (positions if positions > 0 else 512) - (0 if padding is None else padding + 1)


def spec(model: Any, shape: tuple[int, ...]) -> Spec:
    return Spec(shape, torch.int64 if model.main_input_name == "input_ids" else model.dtype)


def as_inputs(model: Any, given: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    """With what else the model is served: a mask, token types, the start of a decoder's output."""
    given = {model.main_input_name: given} if isinstance(given, Tensor) else given
    if (x := given.get(model.main_input_name)) is None:
        return given
    inputs, config = {model.main_input_name: x}, model.config
    if is_text_encoder(model) and takes(model, "attention_mask"):
        padding = getattr(config, "pad_token_id", None)
        mask = torch.ones_like(x) if padding is None else x.ne(padding).long()
        inputs["attention_mask"] = mask.index_fill(1, mask.new_zeros(1).long(), 1)
    if is_text_encoder(model) and has_token_types(model):
        inputs["token_type_ids"] = torch.zeros_like(x)
    if config.is_encoder_decoder and hasattr(config, "decoder_start_token_id"):
        ids = torch.full((len(x), 1), config.decoder_start_token_id or 0, device=x.device)
        inputs["decoder_input_ids"] = torch.cat([ids, x[:, :-1]], 1) if takes_tokens(model) else ids
    return inputs | given


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ExtractionError(
            'hf: models need the `transformers` extra: pip install ".[transformers]".'
        ) from error
    return transformers
