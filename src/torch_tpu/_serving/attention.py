"""The paged KV cache, and attention over it for a batch that mixes prefill and decode.

A cache is [page, slot, head x entry], where an entry is a key and then its value. Page 0 belongs to
no request, and takes the writes of the padding. Layers of different groups hold different pages,
and so can share a cache.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .batches import Batch, Layout
from .buckets import target
from .tracing import boundary

_LANES = 128
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.float32}


@dataclasses.dataclass(frozen=True)
class CacheShape:
    layers: int
    page_size: int
    heads: int
    features: int
    dtype: torch.dtype

    @property
    def entry_size(self) -> int:
        """Whole lanes for the Pallas kernel, so that its slices are aligned."""
        size = 2 * self.features
        return size + -size % _LANES if target().runs_mosaic else size

    @property
    def token_bytes(self) -> int:
        return self.layers * self.heads * self.entry_size * self.dtype.itemsize

    def allocate(self, pages: int) -> list[Tensor]:
        # XLA may widen all of a narrow cache to write a row of it. Only the kernel needs its dtype.
        dtype = self.dtype if target().runs_mosaic else _BITS[self.dtype.itemsize]
        dims = pages, self.page_size, self.heads * self.entry_size
        caches = []
        for _ in range(self.layers):
            caches.append(torch.zeros(dims, dtype=dtype, device="tpu"))
            torch.accelerator.synchronize()
        return caches


class Layer(NamedTuple):
    """What attention knows of one layer of the model."""

    cache: int
    scale: float
    # A query sees so many keys, its own included, or all if 0.
    window: int = 0
    soft_cap: float = 0.0
    group: int = 0
    # What a checkpoint divides keys and values by, so that float8 can hold them.
    key_scale: float = 1.0
    value_scale: float = 1.0


class Attention:
    """What a model's attention layers call during one forward."""

    def __init__(
        self, layout: Layout, batch: Batch, caches: Sequence[Tensor], dtype: torch.dtype
    ) -> None:
        self._layout, self._batch, self._caches, self._dtype = layout, batch, caches, dtype
        # Out here, so that each layer's ops are the same.
        self._slots = batch.positions % layout.page_size
        self._groups = list(zip(batch.token_pages, batch.pages, strict=True))

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """On [token, head, feature]."""
        boundary()
        cache, (token_pages, pages) = self._caches[layer.cache], self._groups[layer.group]
        count, heads, features = key.shape
        is_narrow = self._dtype.itemsize == 1
        if is_narrow:
            most = torch.finfo(self._dtype).max
            key = (key.float() / layer.key_scale).clamp(-most, most)
            value = (value.float() / layer.value_scale).clamp(-most, most)
        entries = F.pad(torch.cat([key, value], 2), (0, cache.shape[2] // heads - 2 * features))
        entries = entries.to(self._dtype).view(count, -1).view(cache.dtype)
        cache.index_put_((token_pages, self._slots), entries)
        grouped = query.reshape(count, heads, -1, features)
        if is_narrow:
            # In the query, since the op's scale is a constant that layers must agree in.
            grouped = grouped * layer.key_scale
        options = layer.scale, layer.window, layer.soft_cap, self._layout.is_causal, self._dtype

        def attend(tiles: Tensor, rows: int) -> Tensor:
            mixed: Tensor = torch.ops.systole.paged_attention(
                grouped, cache, pages, tiles, rows, *options
            )
            return mixed.view(query.shape)

        # Single tokens and longer chunks attend apart. Each call gives zeros in the others' rows.
        mixed = attend(self._batch.single_tiles, 1)
        if count > 1:
            mixed = mixed + attend(self._batch.block_tiles, self._layout.block)
        return mixed * layer.value_scale if is_narrow else mixed
