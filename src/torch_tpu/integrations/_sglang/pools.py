"""SGLang's view of the KV cache. Its books are on the host, where shapes are free to vary."""

from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator, alloc_extend_naive
from sglang.srt.mem_cache.memory_pool import KVCache
from torch import Tensor

from ..._serving.attention import CacheShape


class KVPool(KVCache):
    """Only the cache's size. The core holds its tensors."""

    def __init__(self, size: int, *, head_num: int, head_dim: int, **options: Any) -> None:
        super().__init__(size, **options)
        self.shape = CacheShape(self.layer_num, self.page_size, head_num, head_dim, self.dtype)
        # SGLang counts without page 0.
        self.pages = size // self.page_size + 1
        self._finalize_allocation_log(size)

    def get_kv_size_bytes(self) -> int:
        return int(self.pages * self.page_size * self.shape.token_bytes)

    def _out_of_reach(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError('On "tpu", only attention can read or write the KV cache.')

    get_key_buffer = get_value_buffer = get_kv_buffer = set_kv_buffer = _out_of_reach


class HostAllocator(PagedTokenToKVPoolAllocator):
    """The stock allocator, without its Triton kernels."""

    free_pages: Tensor

    def __init__(self, size: int, **options: Any) -> None:
        super().__init__(size, **options | {"device": "cpu"})

    def alloc_extend(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
        num_new_pages: int | None = None,
    ) -> Tensor | None:
        size = self.page_size
        pages = self._take(int(((seq_lens - 1) // size - (prefix_lens - 1) // size).sum()))
        if pages is None:
            return None
        slots = torch.empty(extend_num_tokens, dtype=torch.int64)
        alloc_extend_naive(prefix_lens, seq_lens, last_loc, pages, slots, size, "cpu")
        return slots

    def alloc_decode(
        self, seq_lens: Tensor, seq_lens_cpu: Tensor, last_loc: Tensor
    ) -> Tensor | None:
        starts_page = (seq_lens - 1) % self.page_size == 0
        pages = self._take(int(starts_page.sum()))
        if pages is None:
            return None
        return (last_loc.long() + 1).masked_scatter_(starts_page, pages * self.page_size)

    def _take(self, count: int) -> Tensor | None:
        if count > len(self.free_pages):
            self.merge_and_sort_free()
        if count > len(self.free_pages):
            return None
        pages, self.free_pages = self.free_pages[:count], self.free_pages[count:]
        return pages
