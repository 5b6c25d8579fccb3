"""Results that PyTorch leaves open, such as the order of ties, reduced to what it does promise."""

import torch

# Their values are whatever the memory held.
UNINITIALIZED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "resize_as_",
}


def _topk(result, x, k, dim=-1, largest=True, sorted=True):
    values, indices = result
    picked = x.gather(dim, indices)
    ordered = indices.sort(dim).values
    repeats = (ordered.diff(dim=dim) == 0).any() if x.dim() > 0 else torch.tensor(False)
    return [part if sorted else part.sort(dim).values for part in (values, picked)], repeats


# By OpInfo name: a function of (result, *args, **kwargs), all on the host.
CANONICAL = {
    "topk": _topk,
}
