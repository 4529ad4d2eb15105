"""Prompts that show a vision-language model an image."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spherical_steering.errors import SteeringError


@dataclass(frozen=True, eq=False)
class Picture:
    """Pixels are large, so they are made again from the image for each batch."""

    processor: Any
    text: str
    image: Any
    key: str
    is_image: NDArray[np.bool_]
    by_token: dict[str, NDArray]
    """The processor's further inputs that have a value for each token."""


class Pictured(np.ndarray):
    """A prompt's tokens, which take their picture wherever they are passed."""

    picture: Picture | None = None


def picture_of(prompt: NDArray) -> Picture | None:
    return prompt.picture if isinstance(prompt, Pictured) else None


def pictured(
    processor: Any, text: str, image: Any, special: bool, name: str, token: int | None
) -> Pictured:
    try:
        inputs = _processed(processor, [text], [image], add_special_tokens=special)
    except (ValueError, TypeError, StopIteration) as error:
        raise SteeringError(f"{name}: {error}") from error
    ids = inputs.pop("input_ids").numpy()
    by_token = {key: value[0].numpy() for key, value in inputs.items() if value.shape == ids.shape}
    by_token.pop("attention_mask", None)
    if not (is_image := ids[0] == token).any():
        raise SteeringError(
            f"{name}: the prompt has none of the model's image tokens. Use its own processor."
        )
    tokens = ids[0].astype(np.int32).view(Pictured)
    tokens.picture = Picture(processor, text, image, image_key(image), is_image, by_token)
    return tokens


def image_inputs(pictures: Sequence[Picture | None], starts: Sequence[int], width: int) -> dict:
    """What a model needs besides the tokens, for rows whose prompts begin at these columns."""
    if not (shown := [each for each in pictures if each is not None]):
        return {}
    texts, images = [each.text for each in shown], [each.image for each in shown]
    inputs = _processed(shown[0].processor, texts, images, padding=True)
    for key in shown[0].by_token:
        inputs[key] = inputs[key].new_zeros(len(pictures), width)
        for row, each, start in zip(inputs[key].numpy(), pictures, starts, strict=True):
            if each is not None:
                row[start : start + len(each.is_image)] = each.by_token[key]
    return {
        key: value for key, value in inputs.items() if key not in ("input_ids", "attention_mask")
    }


def image_key(image: Any) -> str:
    """Equal for copies of one image. Empty where there is none."""
    if image is None:
        return ""
    try:
        content = Path(image).read_bytes() if is_path(image) else image.tobytes()
    except OSError as error:
        raise SteeringError(f"Cannot read the image {image}: {error.strerror}.") from error
    return hashlib.blake2s(content, digest_size=8).hexdigest()


def is_path(image: Any) -> bool:
    return isinstance(image, str | os.PathLike)


def _processed(processor: Any, texts: list[str], images: list[Any], **options: Any) -> dict:
    opened = [[_opened(image)] for image in images]
    return dict(processor(text=texts, images=opened, return_tensors="pt", **options))


def _opened(image: Any) -> Any:
    """A path is only ever a file. A processor would fetch one that looks like an address."""
    from PIL import Image, ImageOps

    if not is_path(image):
        return image.convert("RGB")
    try:
        with Image.open(image) as file:
            return ImageOps.exif_transpose(file).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise SteeringError(f"Cannot read the image {image}: {error}. Check the file.") from error
