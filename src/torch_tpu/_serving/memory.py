"""How much memory the KV cache gets when the user names no size."""

import torch

from _systole import variables

from .. import _C
from .attention import CacheShape
from .runner import Limits

# The engines' fractions are of a device's own memory, and the CPU plugin's is the whole host's.
_BYTES_ON_A_HOST = 2 << 30
# How many arrays the size of a step's logits sampling holds at once, at most.
_LOGITS_AT_ONCE = 8


def cache_bytes(cache: CacheShape, limits: Limits, vocabulary: int, fraction: float) -> int:
    """With the weights loaded. They, the cache and sampling may take `fraction` of the memory."""
    torch.accelerator.synchronize()
    free, total = torch.accelerator.get_memory_info()
    sampling = _LOGITS_AT_ONCE * limits.rows * vocabulary * torch.float32.itemsize
    left = max(int(total * fraction) - (total - free) - sampling, 0)
    if not (_C.runs_on().shares_host or variables.is_simulated()):
        return left
    sequence = (limits.length + 2 * cache.page_size) * cache.token_bytes
    return min(left, max(_BYTES_ON_A_HOST, sequence), limits.sequences * sequence)
