"""The checks of `op_db` on sparse COO tensors, and of `njt_op_db` on jagged ones."""

import functools
import itertools

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.definitions.nested import njt_op_db
from torch.utils._pytree import tree_map_only

from . import tolerances
from .case import SEED, Case, some
from .compare import assert_same_types, misses_of
from .seeding import drew_random_numbers
from .transfer import tensors_in

SAMPLES = 4
DTYPE = torch.float32
# PyTorch's own backward of this crashes for a jagged tensor, on the CPU too.
NO_GRADIENT = {"split_with_sizes"}


def _readable(tensor):
    """What lies between a jagged tensor's sequences does not count."""
    tensor = tensor.detach().cpu()
    if tensor.is_nested:
        return list(tensor.unbind())
    return tensor if tensor.layout == torch.strided else [str(tensor.layout), tensor.to_dense()]


def _run(op, arguments, device, with_gradients, dtype=DTYPE):
    def copy(tensor):
        is_leaf = with_gradients and tensor.is_floating_point()
        tensor = tensor.detach().clone().to(device)
        return (tensor.to(dtype) if tensor.dtype == DTYPE else tensor).requires_grad_(is_leaf)

    args, kwargs = tree_map_only(torch.Tensor, copy, arguments)
    torch.default_generator.manual_seed(SEED)
    result = op.op(*args, **kwargs)
    if with_gradients:
        outputs = [x for x in tensors_in(result) if x.requires_grad]
        leaves = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
        result = torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs])
    return tree_map_only(torch.Tensor, _readable, result)


def _runs_on_cpu(op, arguments):
    try:
        _run(op, arguments, "cpu", False)
    except Exception:
        return False
    return True


def _check(op, all_arguments, findings):
    declared = tolerances.declared(op, tolerances.VALUES, DTYPE)
    samples = some((x for x in all_arguments(op) if _runs_on_cpu(op, x)), SAMPLES)
    passes = [False] if op.name in NO_GRADIENT else [False, True]
    for (number, arguments), with_gradients in itertools.product(samples, passes):
        try:
            want = _run(op, arguments, "cpu", with_gradients)
        except Exception:
            continue
        is_random = drew_random_numbers()
        findings.samples += 1
        place = f"sample {number}, {'gradients' if with_gradients else 'results'}"
        with findings.at(lambda place=place: place) as misses:
            got = _run(op, arguments, "tpu", with_gradients)
            if is_random or "empty" in op.name:
                assert_same_types(got, want)
            else:
                again = functools.partial(_run, op, arguments, "cpu", with_gradients, torch.float64)
                misses += misses_of(got, want, declared, again)


def _sparse_arguments(op):
    for sample in op.sample_inputs("cpu", DTYPE):
        if isinstance(sample.input, torch.Tensor) and sample.input.numel() < 10_000:
            dense = sample.input.to_dense()
            holes = torch.arange(dense.numel()).view(dense.shape) % 3 == 1
            yield (dense.masked_fill(holes, 0).to_sparse(), *sample.args), sample.kwargs


def _jagged_arguments(op):
    for sample in op.sample_inputs("cpu", DTYPE):
        yield (sample.input, *sample.args), sample.kwargs


def cases():
    for suite, ops, arguments in (
        ("sparse", [op for op in op_db if op.supports_sparse], _sparse_arguments),
        ("jagged", [op for op in njt_op_db if op.supports_njt], _jagged_arguments),
    ):
        for op in ops:
            if op.supports_dtype(DTYPE, "cpu"):
                yield Case(suite, op.full_name, DTYPE, functools.partial(_check, op, arguments))
