"""A folder of images as a dataset."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import ExtractionError

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_PIXELS = 2**26
_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}


class ImageFolder(torch.utils.data.Dataset[Tensor]):
    """The images at any depth, by path. Each is scaled to cover `shape`, and centre-cropped."""

    def __init__(
        self,
        root: str | Path,
        shape: Sequence[int] = (3, 224, 224),
        mean: Sequence[float] = MEAN,
        std: Sequence[float] = STD,
    ) -> None:
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise ExtractionError(
                f"Images fit an input of 1 or 3 channels, height and width, not {tuple(shape)}. "
                "Give the data as a file of tensors."
            )
        if shape[1] * shape[2] > MAX_PIXELS:
            raise ExtractionError(f"The shape {shape} is past the limit of {MAX_PIXELS:,} pixels.")
        self.shape = tuple(shape)
        self.mean, self.std = (_per_channel(values, shape[0]) for values in (mean, std))
        self.paths = sorted(path for path in Path(root).rglob("*") if _is_image(path, Path(root)))
        if not self.paths:
            raise ExtractionError(
                f"No images in {str(root)!r}. Name a folder with JPEG or PNG files."
            )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        path, (channels, height, width) = self.paths[index], self.shape
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
                if file.width * file.height > MAX_PIXELS:
                    raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
                image = _eight_bit(ImageOps.exif_transpose(file)).convert(
                    "RGB" if channels == 3 else "L"
                )
        except Exception as error:
            raise ExtractionError(
                f"Cannot read the image {str(path)!r}: {error}. Remove or replace it."
            ) from error
        pixels = np.array(ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC))
        x = torch.from_numpy(pixels).view(height, width, channels).permute(2, 0, 1) / 255
        return ((x - self.mean) / self.std).contiguous()


def _is_image(path: Path, root: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)
    return path.suffix.lower() in _SUFFIXES and not hidden and path.is_file()


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit greys to white."""
    if not image.mode.startswith("I"):
        return image
    return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))


def _per_channel(values: Sequence[float], channels: int) -> Tensor:
    tensor = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
    return tensor if len(tensor) == channels else tensor.mean()
