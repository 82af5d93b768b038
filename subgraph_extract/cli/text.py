"""A text file as a dataset for a model of the transformers library."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtractionError
from .hugging_face import has_token_types, longest_text, tokenizer_of

_SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens")
_LETTERS_PER_TOKEN, _SHORT_TEXT = 16, 2**20


def is_text(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in _SUFFIXES and not path.is_dir()


class Lines(torch.utils.data.Dataset[Any]):
    """An encoder's samples: one on each line, where a tab parts the two texts of a pair."""

    def __init__(self, model: Any, path: Path, length: int | None) -> None:
        self.lines = [line.strip() for line in _read(path).split("\n") if line.strip()]
        self.tokenizer, self.takes_pairs = tokenizer_of(model), has_token_types(model)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.longest = length or min(longest_text(model), self.tokenizer.model_max_length)
        self.padding = "max_length" if length else "longest"

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Any:
        line = self.lines[index]
        return self.tokenizer(
            *(line.split("\t", 1) if self.takes_pairs else [line]),
            truncation=True,
            max_length=self.longest,
            return_token_type_ids=self.takes_pairs,
        )

    def collate(self, samples: Sequence[Any]) -> dict[str, Tensor]:
        length = self.longest if self.padding == "max_length" else None
        options = {"padding": self.padding, "max_length": length, "return_tensors": "pt"}
        return dict(self.tokenizer.pad(samples, **options))


def token_runs(model: Any, path: Path, length: int, count: int) -> Tensor:
    """A decoder's samples: the text's tokens in rows of `length`, or in one shorter row.

    Of a long text, only enough pieces for `count` rows are tokenized, spread over all of it.
    """
    text, tokenizer = _read(path), tokenizer_of(model)
    options = {"add_special_tokens": False, "verbose": False}
    size = _LETTERS_PER_TOKEN * length
    if len(text) > max(count * size, _SHORT_TEXT):
        starts = (len(text) * number // count for number in range(count))
        rows = [tokenizer(text[n : n + size], **options)["input_ids"][1:] for n in starts]
        if whole := [row[:length] for row in rows if len(row) >= length]:
            return torch.tensor(whole)
    ids = torch.tensor(tokenizer(text, **options)["input_ids"])
    if len(ids) < 2:
        raise ExtractionError(f"{path} holds too little text: a decoder needs two tokens or more.")
    length = min(length, len(ids))
    return ids[: len(ids) // length * length].view(-1, length)


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ExtractionError(f"{path} is not UTF-8 text: {error.reason}. Save it so.") from error
    if "\0" in text:
        raise ExtractionError(f"{path} is not UTF-8 text: it has null bytes. Save it so.")
    if not text.strip():
        raise ExtractionError(f"{path} holds no text.")
    return text
