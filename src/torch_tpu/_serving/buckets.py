"""The few sizes that a server's programs are compiled for."""

import bisect

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .. import _C, _settings

# The queries of a prompt attend in blocks of so many rows, so every larger bucket is a multiple.
TILE_ROWS = 32


def target() -> _C.Target:
    return _settings.current().lowered_for


class Buckets:
    """Powers of two up to `most`, and from 96 on the sizes halfway between them."""

    def __init__(self, most: int) -> None:
        self.sizes = [target().tuning.fewest_rows]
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
