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


def _decomposition(left, values, right):
    """Vectors have no fixed sign. They must be orthonormal, and give the matrix back."""
    count = values.shape[-1]
    rebuilt = (left[..., :count] * values.unsqueeze(-2)) @ right[..., :count].mH
    return values, rebuilt, left.mH @ left, right.mH @ right


def _mode(result, x, dim=-1, keepdim=False):
    """The index may be that of any element with the value."""
    values, indices = result
    picked = x.gather(dim, indices if keepdim or x.dim() == 0 else indices.unsqueeze(dim))
    return values, picked, indices.shape


def _kthvalue(result, x, _k, dim=-1, keepdim=False):
    return _mode(result, x, dim, keepdim)


def _logcumsumexp(result, _x, _dim):
    """A complex logarithm is defined up to whole turns."""
    return (result.real, torch.exp(1j * result.imag)) if result.is_complex() else result


# By OpInfo name: a function of (result, *args, **kwargs), all on the host.
CANONICAL = {
    "linalg.eigh": lambda result, *_, **__: _decomposition(result[1], *result),
    "linalg.svd": lambda result, *_, **__: _decomposition(*result[:2], result[2].mH),
    "svd": lambda result, *_, **__: _decomposition(*result),
    "topk": _topk,
    "mode": _mode,
    "kthvalue": _kthvalue,
    "logcumsumexp": _logcumsumexp,
}
