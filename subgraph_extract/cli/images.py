"""A folder of images as a dataset."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile
from torch import Tensor

from ..errors import ExtractionError, check_choice

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_PIXELS = 2**26
_FILTERS = {each.name.lower(): each for each in Image.Resampling}
_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}


class ImageFolder(torch.utils.data.Dataset[Tensor]):
    """The images at any depth, by path. Each is scaled to cover `shape`, and centre-cropped.

    With `crop_pct`, as timm has it, the crop is that share of the scaled image's side.
    """

    def __init__(
        self,
        root: str | Path,
        shape: Sequence[int] = (3, 224, 224),
        mean: Sequence[float] = MEAN,
        std: Sequence[float] = STD,
        crop_pct: float | None = None,
        crop_mode: str = "center",
        interpolation: str = "bicubic",
    ) -> None:
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise ExtractionError(
                f"Images fit an input of 1 or 3 channels, height and width, not {tuple(shape)}. "
                "Give the data as a file of tensors."
            )
        if shape[1] * shape[2] > MAX_PIXELS:
            raise ExtractionError(f"The shape {shape} is past the limit of {MAX_PIXELS:,} pixels.")
        if crop_pct is not None and not 0.1 <= crop_pct <= 2:
            raise ExtractionError(f"crop_pct must be from 0.1 to 2, not {crop_pct}.")
        check_choice("crop_mode", crop_mode, ("center", "squash", "border"))
        check_choice("interpolation", interpolation, tuple(_FILTERS))
        self.shape, self.mean, self.std = tuple(shape), mean, std
        self.crop_pct, self.crop_mode, self.filter = crop_pct, crop_mode, _FILTERS[interpolation]
        self.paths = _image_paths(root)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        channels, height, width = self.shape
        with _opened(self.paths[index], channels) as whole:
            image = self._cropped(whole)
        pixels = torch.from_numpy(np.array(image)).view(height, width, channels)
        return normalised(pixels.permute(2, 0, 1), self.mean, self.std)

    def _cropped(self, image: Image.Image) -> Image.Image:
        _, height, width = self.shape
        if self.crop_pct is None:
            return ImageOps.fit(image, (width, height), self.filter)
        size = [int(side / self.crop_pct + 1e-9) for side in (width, height)]
        if self.crop_mode != "squash":
            fit = min if self.crop_mode == "border" else max
            zoom = fit(size[0] / image.width, size[1] / image.height)
            size = [int(side * zoom + 1e-9) for side in image.size]
        if size[0] * size[1] > MAX_PIXELS:
            raise ValueError("it is too long and narrow")
        left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
        scaled = image.resize((size[0], size[1]), self.filter)
        fill = [round(255 * x) for x in self.mean][: len(image.getbands())]
        result = Image.new(
            image.mode, (width, height), tuple(fill) if self.crop_mode == "border" else 0
        )
        result.paste(scaled, (-left, -top))
        return result


class ProcessedImages(torch.utils.data.Dataset[Image.Image]):
    """The images at any depth, which `process` makes into batches: at `size`, if one is given."""

    def __init__(
        self,
        root: str | Path,
        process: Callable[..., dict[str, Tensor]],
        channels: int,
        size: Sequence[int] | None,
    ) -> None:
        self.paths, self.process = _image_paths(root), process
        self.channels, self.size = channels, size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Image.Image:
        with _opened(self.paths[index], self.channels) as image:
            return ImageOps.fit(image, (self.size[1], self.size[0])) if self.size else image

    def collate(self, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        return self.process(images, keep_size=bool(self.size))


def classes_of(paths: Sequence[Path]) -> Tensor:
    """From the folder of each image: its number, or else its place in the alphabet."""
    root = Path(os.path.commonpath([path.parent for path in paths]))
    if any(path.parent == root for path in paths):
        raise ExtractionError(f"--max-drop needs a folder for each class, and {root} holds images.")
    names = [path.relative_to(root).parts[0] for path in paths]
    places = {name: place for place, name in enumerate(sorted(set(names)))}
    are_numbers = all(name.isdecimal() for name in places)
    return torch.tensor([int(name) if are_numbers else places[name] for name in names])


def normalised(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Of bytes. If the statistics are for another number of channels, their mean is used."""

    def per_channel(values: Sequence[float]) -> Tensor:
        tensor = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
        return tensor if len(tensor) == pixels.shape[-3] else tensor.mean()

    return ((pixels / 255 - per_channel(mean)) / per_channel(std)).contiguous()


@contextlib.contextmanager
def _opened(path: Path, channels: int) -> Iterator[Image.Image]:
    """Upright and in bytes. An error in the block is blamed on the file."""
    try:
        # Given a name, Pillow maps a plain TIFF to memory, and misreads a turned one.
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as raw,
            Image.open(raw) as file,
        ):
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
            upright = _eight_bit(ImageOps.exif_transpose(file), file)
            yield upright.convert("L" if channels == 1 else "RGB")
    except Exception as error:
        raise ExtractionError(
            f"Cannot read the image {str(path)!r}: {error}. Remove or replace it."
        ) from error


def _image_paths(root: str | Path) -> list[Path]:
    if not (paths := sorted(_images_in(Path(root)))):
        raise ExtractionError(f"No images in {str(root)!r}. Name a folder with JPEG or PNG files.")
    return paths


def _images_in(folder: Path, outer: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, but not round in a circle."""
    if not folder.is_dir() or folder.resolve() in outer:
        return
    for path in folder.iterdir():
        if path.name.startswith((".", "__MACOSX")):
            continue
        if path.is_symlink() and not path.exists():
            warnings.warn(f"{path} is a broken link, to {path.readlink()}.", stacklevel=2)
        elif path.suffix.lower() in _SUFFIXES and path.is_file():
            yield path
        yield from _images_in(path, (*outer, folder.resolve()))


def _eight_bit(image: Image.Image, file: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deeper greys, which makes them white or black."""
    if not image.mode.startswith(("I", "F")):
        return image
    bits = file.tag_v2[BITSPERSAMPLE][0] if isinstance(file, TiffImageFile) else 16
    values, white = np.asarray(image), 1 if image.mode == "F" else 2**bits - 1
    if image.mode == "I" and isinstance(file, TiffImageFile):
        raise ValueError("signed and 32-bit integers do not say which value is white")
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values are not all from 0 to {white}, so its white is unknown")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
