"""Images to learn from. A batch is floats from 0 to 1, [images, 3, side, side], and labels."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from .errors import attempt, fail
from .folders import files_under

PALE = 224
# Pillow also knows these by their suffixes, but they hold data, video or documents.
NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PDF", "WMF"}
SUFFIXES = {
    suffix for suffix, name in Image.registered_extensions().items() if name not in NOT_PICTURES
}


class Shapes:
    """A bright shape on a dark ground, drawn anew each time, in any colour, size and place."""

    def __init__(self, side: int) -> None:
        self.side = side
        self.classes = ["disc", "square", "cross", "ring"]

    def batch(self, size: int) -> tuple[Tensor, Tensor]:
        labels = torch.randint(len(self.classes), (size,))
        grid = torch.linspace(-1, 1, self.side)
        radius = torch.empty(size, 1, 1).uniform_(0.45, 0.7)
        across, down = torch.empty(2, size, 1, 1).uniform_(-0.25, 0.25)
        x, y = (grid - across).abs() / radius, (grid[:, None] - down).abs() / radius
        distance, square = x.hypot(y), x.maximum(y) < 1
        shapes = [distance < 1, square, square & (x.minimum(y) < 0.3), (distance - 0.8).abs() < 0.2]
        inside = torch.stack(shapes)[labels, torch.arange(size), None]
        colour = torch.empty(size, 3, 1, 1).uniform_(0.5, 1)
        return torch.where(inside, colour, 0.2 * torch.rand(size, 3, 1, 1)), labels

    def held_out(self, size: int) -> tuple[Tensor, Tensor]:
        return self.batch(size)


class Folder:
    """The images under a folder. One's class is the name of the subfolder that it is under."""

    def __init__(self, root: Path, side: int, hold_out: bool = False) -> None:
        if not (files := files_under(root, SUFFIXES)):
            fail(f"{root} has no images, such as .png or .jpg files.")
        for file in files:
            # This reads only the header.
            with attempt(f"read the image {file}"):
                Image.open(file).close()
        names = ["".join(file.relative_to(root).parent.parts[:1]) for file in files]
        self.side, self.classes = side, sorted(set(names))
        index = {name: i for i, name in enumerate(self.classes)}
        items = [(file, index[name]) for file, name in zip(files, names, strict=True)]
        self.unseen = items[1::10] if hold_out else []
        if hold_out:
            del items[1::10]
        self.seen = items

    def batch(self, size: int) -> tuple[Tensor, Tensor]:
        return self.draw(self.seen, size)

    def held_out(self, size: int) -> tuple[Tensor, Tensor]:
        return self.draw(self.unseen, size)

    def draw(self, items: list[tuple[Path, int]], size: int) -> tuple[Tensor, Tensor]:
        chosen = [items[i] for i in torch.randint(len(items), (size,)).tolist()]
        images = torch.stack([read_image(file, self.side) for file, _ in chosen])
        return images, torch.tensor([label for _, label in chosen])


def read_image(path: Path, side: int) -> Tensor:
    """Upright, in RGB, opaque, and cropped to its central square."""
    with attempt(f"read the image {path}"), Image.open(path) as file:
        image = in_8_bits(ImageOps.exif_transpose(file), file.format)
        if image.has_transparency_data:
            image = on_a_ground(image.convert("RGBA"))
        pixels = np.array(ImageOps.fit(image.convert("RGB"), (side, side)))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255


def on_a_ground(image: Image.Image) -> Image.Image:
    """White, unless all that shows is so pale that it would vanish there."""
    shown = np.array(image.convert("L"))[np.array(image.getchannel("A")) > 0]
    ground = "black" if shown.size and shown.min() >= PALE else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image)


def in_8_bits(image: Image.Image, file_format: str | None) -> Image.Image:
    """convert() would clip deeper values at 255, and round floats to whole numbers."""
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format == "PPM"):
        return Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    if image.mode not in ("I", "F"):
        return image
    values = np.array(image)
    if image.mode == "F" and values.min() >= 0 and values.max() <= 1:
        return Image.fromarray((values * 255).round().astype(np.uint8))
    raise ValueError(
        f"its pixels are {values.dtype} from {values.min()} to {values.max()}, and nothing says "
        "which value is white. Save it with 8 or 16 unsigned bits, or as floats from 0 to 1"
    )
