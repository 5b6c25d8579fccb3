"""The ops that scripts for Google's backend call, in terms of PyTorch's own."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

_Sizes = int | Sequence[int]
# They tune Google's kernel, and mean nothing here.
_SPLASH_TUNING = {
    *("block_q", "block_kv", "block_dkv", "block_kv_compute", "block_q_dkv", "block_kv_dkv"),
    *("block_kv_dkv_compute", "block_q_dq", "block_kv_dq", "use_fused_bwd_kernel", "use_vmap_bwd"),
    *("q_layout", "k_layout", "v_layout"),
}


def pooling(pool: Callable[..., Any]) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The op and its backward. XLA drops the indices that nothing reads."""

    def forward(
        input: Tensor,
        kernel_size: _Sizes,
        stride: _Sizes | None = None,
        padding: _Sizes = 0,
        dilation: _Sizes = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        result: Tensor = pool(input, kernel_size, stride, padding, dilation, ceil_mode)
        return result

    def backward(grad_output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        pullback = torch.func.vjp(lambda x: forward(x, *args, **kwargs), input)[1]
        result: Tensor = pullback(grad_output)[0]
        return result

    return forward, backward


torch.library.impl("systole::barrier", "Meta", lambda x: x.new_empty(x.shape))


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Any:
        return torch.ops.systole.barrier(x) if x.device.type == "tpu" else x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def optimization_barrier(inputs: Any) -> Any:
    """The same values, each of which XLA computes once and fuses with nothing that follows."""
    return tree_map_only(Tensor, _Barrier.apply, inputs)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else out.resize_as_(result).copy_(result)


def ragged_dot(
    lhs: Tensor, rhs: Tensor, group_sizes: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Consecutive groups of the rows of `lhs`, each times its own matrix of `rhs`."""
    return _into(out, torch._grouped_mm(lhs, rhs, group_sizes.cumsum(0, dtype=torch.int32)))


def ragged_dot_weight_grad(lhs: Tensor, grad_output: Tensor, group_sizes: Tensor) -> Tensor:
    return ragged_dot(lhs.t(), grad_output, group_sizes)


def all_gather_dim(input: Tensor, dim: int, group: Any = None) -> Tensor:
    from torch.distributed import _functional_collectives as collectives

    # torch 2.13 renamed this one and the next.
    gather: Any = getattr(collectives, "all_gather_single", collectives.all_gather_tensor)
    result: Tensor = gather(input, range(input.dim())[dim], group or dist.group.WORLD)
    return result


def reduce_scatter_dim(
    input: Tensor, dim: int, group: Any = None, reduce_op: str = "sum"
) -> Tensor:
    from torch.distributed import _functional_collectives as collectives

    scatter: Any = getattr(collectives, "reduce_scatter_single", collectives.reduce_scatter_tensor)
    result: Tensor = scatter(input, reduce_op, range(input.dim())[dim], group or dist.group.WORLD)
    return result


def ragged_all_to_all(
    operand: Tensor,
    output: Tensor,
    input_offsets: Tensor,
    send_sizes: Tensor,
    output_offsets: Tensor,
    recv_sizes: Tensor,
    process_group_name: Any,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`output`, with the rows that the other ranks send. As in XLA, the sender says where they go.

    The host reads the offsets and the sizes.
    """
    group = dist.distributed_c10d._resolve_process_group(process_group_name)
    places = torch.empty_like(output_offsets)
    dist.all_to_all_single(places, output_offsets, group=group)

    def rows(offsets: Tensor, sizes: Tensor) -> tuple[Tensor, list[int]]:
        """Those of all the slices, and how many of them each rank has."""
        starts, lengths = offsets.tolist(), sizes.cpu()
        runs = [torch.arange(x, x + n) for x, n in zip(starts, lengths.tolist(), strict=True)]
        return torch.cat(runs).to(operand.device), lengths.view(group.size(), -1).sum(1).tolist()

    (taken, sent), (put, received) = rows(input_offsets, send_sizes), rows(places, recv_sizes)
    arrived = output.new_empty(len(put), *output.shape[1:])
    dist.all_to_all_single(arrived, operand.index_select(0, taken), received, sent, group)
    return _into(out, output.index_copy(0, put, arrived))


def send(tensors: Sequence[Tensor], dst: int, tag: int) -> None:
    for tensor in tensors:
        dist.send(tensor, dst, tag=tag)


def recv(tensors: Sequence[Tensor], src: int, tag: int) -> Sequence[Tensor]:
    """Into `tensors`, which it returns."""
    for tensor in tensors:
        dist.recv(tensor, src, tag=tag)
    return tensors


def splash_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    local_window_size: int | None = None,
    enable_gqa: bool = False,
    **tuning: Any,
) -> Tensor:
    """With a window, a query attends to itself and to that many keys before it."""
    for name in tuning:
        if name not in _SPLASH_TUNING:
            raise TypeError(f"splash_sdpa() got an unexpected keyword argument {name!r}")
    # As in Google's, grouped queries need no asking.
    enable_gqa = enable_gqa or q.size(1) != k.size(1)
    if local_window_size is None:
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
    from torch.nn.attention import flex_attention as flex

    def is_near(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key <= local_window_size)

    mask = flex.create_block_mask(is_near, None, None, q.size(2), k.size(2), q.device)
    attend: Any = flex.flex_attention
    attend = attend if torch.compiler.is_compiling() else torch.compile(attend)
    result: Tensor = attend(q, k, v, block_mask=mask, scale=scale, enable_gqa=enable_gqa)
    return result


def _resized(nt: Any, total: int, fill: float = 0) -> Tensor:
    """The same sequences, in values of another length."""
    values, dim = nt.values(), nt._ragged_idx - 1
    edges = [0, 0] * (values.dim() - dim - 1) + [0, total - values.size(dim)]
    return torch.nested.nested_tensor_from_jagged(
        F.pad(values, edges, value=fill),
        nt.offsets(),
        nt.lengths(),
        nt._ragged_idx,
        nt._maybe_min_seqlen,
        nt._maybe_max_seqlen,
    )


def _total(nt: Any) -> int:
    if nt.layout != torch.jagged:
        raise ValueError(f"Expected a tensor of layout torch.jagged, but got {nt.layout}.")
    return int(nt.values().size(nt._ragged_idx - 1))


def align_jagged_to_multiple(nt: Tensor, multiple: int = 128, padding_value: float = 0.0) -> Tensor:
    if multiple < 1:
        raise ValueError(f"multiple must be positive, but got {multiple}.")
    return _resized(nt, _total(nt) + -_total(nt) % multiple, padding_value)


def strip_jagged_padding(nt: Any, valid_tokens: int | None = None) -> Tensor:
    """Without `valid_tokens`, the host reads the last offset."""
    total, kept = _total(nt), int(nt.offsets()[-1]) if valid_tokens is None else valid_tokens
    if not 0 <= kept <= total:
        raise ValueError(f"Cannot keep {kept} tokens of {total}.")
    return _resized(nt, kept)


def needing_sparse_core(name: str) -> Callable[..., NoReturn]:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"torch.tpu.ops.{name} needs the SparseCore, which Systole does not program. Use "
            "nn.Embedding or nn.EmbeddingBag with sparse=True."
        )

    return refuse
