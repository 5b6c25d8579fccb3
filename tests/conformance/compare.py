"""How far a result is from the CPU's, by PyTorch's tolerances and its rule for rounding."""

import functools
import math

import torch
from torch.testing._comparison import default_tolerances
from torch.utils._pytree import tree_leaves

from .case import miss_of

_ROUNDED = (torch.float16, torch.bfloat16, torch.float32, torch.complex64)


def _wrong_values(ours, theirs, declared):
    """None if they agree. The error is in tolerances; for integers, it is the difference."""
    dtype = theirs.dtype
    ours, theirs = (x.to_dense().resolve_conj().resolve_neg() for x in (ours, theirs))
    if dtype.is_floating_point or dtype.is_complex:
        rtol, atol = map(max, default_tolerances(dtype), declared)
        wide = torch.complex128 if dtype.is_complex else torch.float64
        ours, theirs = ours.to(wide), theirs.to(wide)
        wrong = ~torch.isclose(ours, theirs, rtol, atol, equal_nan=True)
    else:
        rtol, atol, wrong = 0, 1, ours != theirs
        wide = torch.float64
    if not wrong.any():
        return None
    ours, theirs = ours[wrong], theirs[wrong]
    errors = (ours.to(wide) - theirs.to(wide)).abs() / (atol + rtol * theirs.to(wide).abs())
    errors = errors.nan_to_num(math.inf, math.inf).clamp(min=1)
    worst = errors.argmax()
    return {
        "error": _rounded_up(errors[worst].item()),
        "elements": len(errors),
        "text": f"{ours[worst].item()!r} should be {theirs[worst].item()!r}",
    }


def _rounded_up(error):
    return math.ceil(error * 100) / 100 if error < 1e15 else error


def _distance(result, exact):
    result, exact = result.to(exact.dtype), exact.resolve_conj()
    same = (result == exact) | (result.isnan() & exact.isnan())
    return torch.where(same, 0, (result - exact).abs()).nan_to_num(torch.inf, torch.inf).sum()


def _after_rounding(miss, ours, theirs, precise, declared):
    """What is left of a miss once the result in double precision has had its say."""
    if precise is None or precise.shape != theirs.shape:
        return miss
    distance = _distance(ours, precise)
    if distance.isfinite() and distance <= _distance(theirs, precise):
        return None
    other = _wrong_values(ours, precise.to(theirs.dtype), declared)
    return other and min(miss, other, key=lambda either: either["error"])


def _misses_of_one(ours, theirs, declared, precise):
    if isinstance(theirs, float | complex) and type(ours) is type(theirs):
        dtype = torch.as_tensor(theirs).dtype
        declared = tuple(map(max, default_tolerances(dtype), declared))
        wide = torch.complex128 if dtype.is_complex else torch.float64
        yield _wrong_values(*(torch.tensor(x, dtype=wide) for x in (ours, theirs)), declared)
    elif not isinstance(theirs, torch.Tensor):
        assert not isinstance(ours, torch.Tensor) and ours == theirs, f"{ours!r} != {theirs!r}"
    else:
        assert isinstance(ours, torch.Tensor), f"{ours!r} is not a tensor"
        for name in ("shape", "layout", "device"):
            mine, wanted = getattr(ours, name), getattr(theirs, name)
            assert mine == wanted, f"the {name} is {mine}, and on the CPU {wanted}"
        if ours.dtype != theirs.dtype:
            yield miss_of(TypeError(f"the dtype is {ours.dtype}, and on the CPU {theirs.dtype}"))
            ours = ours.to(theirs.dtype)
        miss = None if theirs.is_meta else _wrong_values(ours, theirs, declared)
        if miss and theirs.dtype in _ROUNDED:
            miss = _after_rounding(miss, ours, theirs, precise(), declared)
        yield miss


def misses_of(got, want, declared=(0, 0), in_double=None):
    """Both are on the host. `in_double()` computes `want` again, in double precision.

    A float result that misses the CPU's passes if it is within tolerance of the double one, or no
    further from it than the CPU's is. PyTorch judges its own decompositions by that rule.
    """
    got, want = tree_leaves(got), tree_leaves(want)
    assert len(got) == len(want), f"{len(got)} results, but the CPU has {len(want)}"

    @functools.cache
    def exact():
        try:
            return dict(enumerate(tree_leaves(in_double()))) if in_double else {}
        except Exception:
            return {}

    misses = []
    for position, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        try:
            found = [*_misses_of_one(ours, theirs, declared, lambda p=position: exact().get(p))]
        except AssertionError as error:
            found = [miss_of(error)]
        misses += [m | {"text": f"result {position}: {m['text']}"} for m in found if m]
    return misses


def assert_same_types(got, want):
    def types(tree):
        leaves = tree_leaves(tree)
        return [(x.dtype, x.shape) if isinstance(x, torch.Tensor) else type(x) for x in leaves]

    assert types(got) == types(want), f"{types(got)} != {types(want)}"
