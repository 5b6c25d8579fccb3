"""Runs PyTorch's OpInfos on the CPU, and each ATen call that they make on the device as well.

The device's call is captured and dropped, so nothing is compiled: it shows only shapes and strides.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torch_tpu import _C


def in_order(tensor, order):
    """A copy whose dimensions lie in memory in this order, outermost first."""
    copy = torch.empty_permuted(tensor.shape, list(order), dtype=tensor.dtype)
    return copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def channels_last(tensor):
    rank = tensor.dim()
    return in_order(tensor, [0, *range(2, rank), 1] if rank > 2 else range(rank)[::-1])


def reversed_order(tensor):
    return in_order(tensor, range(tensor.dim())[::-1])


def channels_innermost(tensor):
    """As `movedim(-1, 0)` leaves a tensor."""
    return in_order(tensor, [*range(1, tensor.dim()), 0][: tensor.dim()])


def resized(sizes_for):
    """Gives a channels-last tensor of other sizes. Many ops will refuse it."""

    def layout(tensor):
        if tensor.numel() == 0 or tensor.dim() == 0:
            return tensor
        sizes = sizes_for(list(tensor.shape))
        values = tensor.detach().flatten().repeat(24)[: torch.Size(sizes).numel()]
        return channels_last(values.view(sizes).requires_grad_(tensor.requires_grad))

    return layout


ORDERS = [lambda tensor: tensor, channels_last, reversed_order, channels_innermost]
OTHER_SIZES = [
    resized(lambda sizes: sizes[:2] + [1] * len(sizes[2:])),
    resized(lambda sizes: [1 if dim == 1 else size for dim, size in enumerate(sizes)]),
    resized(lambda _: [2, 3, 2, 2]),
    resized(lambda _: [2, 3, 1, 1]),
]
# The CPU's kernels for these corrupt memory when the sizes do not suit the other arguments.
UNCHECKED = ("max_pool", "ctc_loss")


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def described(tree):
    return tree_map_only(torch.Tensor, lambda x: (x.dtype, list(x.shape), x.stride()), tree)


class Calls(TorchDispatchMode):
    """Notes each new call, with its results."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        tensors = tensors_in((args, kwargs, results))
        dense = all(x.layout == torch.strided and not x.is_nested for x in tensors)
        if dense and op.namespace == "aten" and not op.is_view and not op._schema.is_mutable:
            text = f"{op}{described(args)} {described(kwargs)}"
            self.calls[text] = (
                op,
                args,
                kwargs or {},
                [(x.shape, x.stride()) for x in tensors_in(results)],
            )
        return results


def calls_of(info, samples_per_op):
    """(text, op, args, kwargs, the results' sizes and strides), for forward and backward."""
    dtypes = [d for d in (torch.float32, torch.int64, torch.complex64) if d in info.dtypes]
    if not dtypes:
        return []
    differentiable = info.supports_autograd and dtypes[0] in info.supported_backward_dtypes("cpu")
    samples = list(info.sample_inputs("cpu", dtypes[0], requires_grad=differentiable))
    samples = [s for s in samples if all(x.layout == torch.strided for x in _tensors_of(s))]
    # The last of the samples that have the most dimensions, and others from all over.
    richest = sorted(samples, key=lambda s: sum(n > 1 for x in _tensors_of(s)[:1] for n in x.shape))
    chosen = richest[-1:] + samples[:: len(samples) // samples_per_op + 1]
    mode = Calls()
    for sample in chosen:
        for layout in ORDERS + (
            [] if any(name in info.name for name in UNCHECKED) else OTHER_SIZES
        ):
            args, kwargs = tree_map_only(torch.Tensor, layout, _arguments(sample))
            # The CPU's kernel is the judge of which of these inputs are valid.
            with contextlib.suppress(Exception), mode:
                results = [x for x in tensors_in(info(*args, **kwargs)) if x.requires_grad]
                leaves = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
                torch.autograd.grad(
                    results, leaves, [x.detach() for x in results], allow_unused=True
                )
    return [(text, *call) for text, call in mode.calls.items()]


def _arguments(sample):
    return (sample.input, *sample.args), sample.kwargs


def _tensors_of(sample):
    return tensors_in(_arguments(sample))


def on_device(op, args, kwargs):
    """The results of the call on unwritten tensors, or None if it needs values or the CPU."""

    def move(leaf):
        if not isinstance(leaf, torch.Tensor):
            return torch.device("tpu") if isinstance(leaf, torch.device) else leaf
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="tpu")

    results = []

    def run(_):
        moved_args, moved_kwargs = tree_map(move, (args, kwargs))
        results.extend(tensors_in(op(*moved_args, **moved_kwargs)))
        return []

    try:
        _C.capture(run, [], 0, False)
    except (RuntimeError, IndexError):
        return None
    return results
