"""A folder of images, for a suite's vision model with its own preprocessing."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from tunemill.errors import TunemillError
from tunemill.examples.items import Item
from tunemill.examples.readers.base import Request
from tunemill.models.data import image_files
from tunemill.models.sources import SOURCES
from tunemill.support.text import one_line

MAX_PIXELS = 80_000_000
MAX_ASPECT = 100
"""Preprocessing scales the shorter side up, so a sliver would become huge."""

_MODES = {1: "L", 3: "RGB"}


def read(request: Request) -> Iterator[Item]:
    signature, entry, folder = request.signature, request.entry, request.data.path
    sizes = {
        each.name: min(max(signature.inputs[position].shape[axis], each.min), each.max)
        for each in signature.dimensions
        for position, axis in each.axes
    }
    shapes = signature.input_shapes(sizes)
    if len(shapes) != 1 or len(shapes[0]) not in (3, 4) or shapes[0][-3] not in _MODES:
        raise TunemillError(
            f"the model takes inputs of shapes {one_line(str(shapes), 100)}, and not one image in "
            "colour or grey; give them as FILE.npz or path:FILE,function:NAME"
        )
    *batch, channels, height, width = shapes[0]
    prepare = SOURCES[entry.source].image_transform(entry, request.module, (height, width))
    for file in image_files(folder, entry.seed)[: request.most]:
        origin = str(file.relative_to(folder.parent))
        pixels = _cropped(prepare(_decoded(file, origin, _MODES[channels])), height, width).numpy()
        yield request.item([pixels[None] if batch else pixels], None, origin)


def _decoded(file: Path, origin: str, mode: str) -> Image.Image:
    try:
        with Image.open(file) as image:
            shorter, longer = sorted(image.size)
            if shorter * longer > MAX_PIXELS or longer > MAX_ASPECT * shorter:
                raise TunemillError(
                    f"{origin} is {image.width} by {image.height}, and the limits are "
                    f"{MAX_PIXELS:,} pixels and sides of {MAX_ASPECT} to 1; crop or remove it"
                )
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # `convert` would clip these to white
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return upright.convert(mode)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = one_line(str(error), 200)
        raise TunemillError(f"{origin} is not a whole image ({cause}); remove it") from None


def _cropped(pixels: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """A detector's or segmenter's preprocessing keeps each image's own proportions."""
    if pixels.shape[-2:] == (height, width):
        return pixels
    from torchvision.transforms import functional

    scale = max(height / pixels.shape[-2], width / pixels.shape[-1])
    covering = [round(side * scale) for side in pixels.shape[-2:]]
    return functional.center_crop(functional.resize(pixels, covering), [height, width])
