"""The few sizes that a server's programs are compiled for."""

from __future__ import annotations

import bisect

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .. import _C

# The queries of a prompt attend in blocks of so many rows, so every larger bucket is a multiple.
TILE_ROWS = 32


def for_tpu() -> bool:
    return _C.get_target() == _C.Target.tpu


class Buckets:
    """Powers of two up to `most`, and from 96 on the sizes halfway between them."""

    def __init__(self, most: int) -> None:
        # A TPU pads fewer rows to a tile's anyway.
        self.sizes = [8 if for_tpu() else 1]
        while (last := self.sizes[-1]) < most:
            power = 1 << (last.bit_length() - 1)
            self.sizes.append(last + (power // 2 if last >= 2 * TILE_ROWS else power))

    @property
    def largest(self) -> int:
        return self.sizes[-1]

    def fit(self, count: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, count)]


def upload(array: npt.NDArray[np.generic]) -> Tensor:
    return torch.from_numpy(array).to("tpu")
