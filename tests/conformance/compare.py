"""When two results count as equal: by PyTorch's tolerances and its rule for rounding."""

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.utils._pytree import tree_leaves


def tolerances(info, dtype):
    """The widest (rtol, atol) that an OpInfo, ModuleInfo or OptimizerInfo declares for `dtype`."""
    rtol = atol = 0.0
    for entry in getattr(info, "decorators", ()):
        for decorator in getattr(entry, "decorators", [entry]):
            if isinstance(decorator, precisionOverride) and dtype in decorator.d:
                atol = max(atol, decorator.d[dtype])
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                rtol = max(rtol, decorator.d[dtype].rtol)
                atol = max(atol, decorator.d[dtype].atol)
    return rtol, atol


def _assert_close(got, want, declared):
    if not isinstance(want, torch.Tensor | float | complex):
        assert got == want, f"{got!r} != {want!r}"
        return
    dtype = torch.as_tensor(want).dtype
    rtol, atol = default_tolerances(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        rtol, atol = max(rtol, declared[0]), max(atol, declared[1])
    torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)


def _distance(result, exact):
    result, exact = result.to(exact.dtype), exact.resolve_conj()
    same = (result == exact) | (result.isnan() & exact.isnan())
    return torch.where(same, 0, (result - exact).abs()).nan_to_num(torch.inf, torch.inf).sum()


def assert_matches(got, want, declared=(0, 0), in_double=None):
    """Both are on the host. `in_double()` computes `want` again, in double precision.

    A float result that misses the CPU's passes if it is within tolerance of the double one, or no
    further from it than the CPU's is. PyTorch judges its own decompositions by that rule.
    """
    got, want, exact = tree_leaves(got), tree_leaves(want), None
    assert len(got) == len(want), f"{len(got)} results, but the CPU has {len(want)}"
    for position, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        try:
            _assert_close(ours, theirs, declared)
        except AssertionError as mismatch:
            mismatch.add_note(f"[result {position}]")
            if in_double is None or not _is_rounded(ours, theirs):
                raise
            try:
                exact = exact or tree_leaves(in_double())
            except Exception:
                raise mismatch from None
            precise = exact[position]
            if precise.shape != theirs.shape:
                raise
            distance = _distance(ours, precise)
            if distance.isinf() or distance > _distance(theirs, precise):
                _assert_close(ours, precise.to(theirs.dtype), declared)


def _is_rounded(ours, theirs):
    return (
        isinstance(ours, torch.Tensor)
        and (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        and ours.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.complex64)
    )


def assert_same_types(got, want):
    def types(tree):
        leaves = tree_leaves(tree)
        return [(x.dtype, x.shape) if isinstance(x, torch.Tensor) else type(x) for x in leaves]

    assert types(got) == types(want), f"{types(got)} != {types(want)}"
