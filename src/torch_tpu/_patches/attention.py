"""FlexAttention, and attention over jagged tensors. PyTorch lists their devices by name."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import DispatchKey

from .patch import Patch


def _accept_tpu(original: Any, query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.device.type != "tpu":
        original(query, key, value)


def _flex_forward(*args: Any) -> Any:
    from .._flex import attention

    with torch._C._DisableAutocast():
        return attention.forward(*args)


def _flex_backward(*args: Any) -> Any:
    from .._flex import attention

    with torch._C._DisableAutocast():
        return attention.backward(*args)


def _flex_under_autocast(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    dtype = torch.get_autocast_dtype("tpu")
    operands = [x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value)]
    with torch._C._DisableAutocast():
        return torch.ops.higher_order.flex_attention(*operands, *rest)


def _register_flex_kernels() -> None:
    operators: Any = torch.ops.higher_order
    autocast = torch._C._dispatch_key_parse("AutocastPrivateUse1")
    operators.flex_attention.py_impl(DispatchKey.PrivateUse1)(_flex_forward)
    operators.flex_attention.py_impl(autocast)(_flex_under_autocast)
    operators.flex_attention_backward.py_impl(DispatchKey.PrivateUse1)(_flex_backward)
    operators.flex_attention_backward.fallthrough(autocast)


def _padded(x: Any) -> tuple[Tensor, Tensor]:
    """From [batch, head, jagged, feature]. With it come the positions that are not padding."""
    offsets = x.offsets()
    lengths = offsets.diff() if x.lengths() is None else x.lengths()
    places = torch.arange(x._get_max_seqlen(), device=x.device)
    is_real = places < lengths.unsqueeze(1)
    rows = x.transpose(1, 2).values()[(offsets[:-1, None] + places).where(is_real, 0)]
    return rows.where(is_real[:, :, None, None], 0).transpose(1, 2), is_real


def _jagged_like(query: Any, padded: Tensor) -> Tensor:
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    starts = query.offsets()[:-1]
    rows = torch.arange(query._values.size(1), dtype=starts.dtype, device=query.device)
    # A row between two sequences may get any value.
    sequences = (torch.searchsorted(starts, rows, right=True) - 1).clamp(min=0)
    places = (rows - starts[sequences]).clamp(0, padded.size(2) - 1)
    result: Tensor = nested_view_from_values_offsets_lengths(
        padded.transpose(1, 2)[sequences, places],
        query.offsets(),
        query.lengths(),
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    )
    return result.transpose(1, 2)


def _jagged_attention(
    original: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Dense attention over the batch, padded to its longest sequence, which then gets a bound."""
    operands = query, key, value
    options = attn_mask, dropout_p, is_causal, scale, enable_gqa
    is_ours = attn_mask is None and all(x.is_nested and x.device.type == "tpu" for x in operands)
    if is_ours and all(x.dim() == 3 and x._ragged_idx == 1 for x in operands):
        query, key, value = (x.unsqueeze(2).transpose(1, 2) for x in operands)
        return _jagged_attention(original, query, key, value, *options).transpose(1, 2).squeeze(2)
    if not is_ours or not all(x.dim() == 4 and x._ragged_idx == 2 for x in operands):
        return original(*operands, *options)
    if not query.size(0) == key.size(0) == value.size(0):
        raise RuntimeError(
            "Expected query, key and value to have the same batch size, but got "
            f"{query.size(0)}, {key.size(0)} and {value.size(0)}."
        )
    (queries, _), (keys, is_key), (values, _) = map(_padded, operands)
    mask = is_key[:, None, None, :]
    # A sequence's padding comes after all of its own queries, and so needs no mask.
    if is_causal and query.size(2) != key.size(2):
        mask, is_causal = mask.expand(-1, 1, queries.size(2), -1).tril(), False
    mixed = F.scaled_dot_product_attention(
        queries,
        keys,
        values,
        None if is_causal else mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )
    return _jagged_like(query, mixed)


PATCHES = [
    Patch(
        "flex_attention",
        "[FlexAttention](features.md#flexattention) has kernels for the device",
        function=_register_flex_kernels,
        needs=[
            "torch._higher_order_ops.flex_attention:FlexAttentionHOP.__call__"
            "(self, query, key, value, score_mod, block_mask, scale, kernel_options, "
            "score_mod_other_buffers, mask_mod_other_buffers)"
        ],
    ),
    Patch(
        "flex_device",
        "`flex_attention` accepts the device",
        {"torch.nn.attention.flex_attention:_validate_device(query, key, value)": _accept_tpu},
    ),
    Patch(
        "jagged_attention",
        "Attention over [jagged tensors](features.md#jagged-tensors) runs on the device",
        {
            "torch.nested._internal.ops:jagged_scaled_dot_product_attention(query, key, value, "
            "attn_mask, dropout_p, is_causal, scale, enable_gqa)": _jagged_attention
        },
    ),
]
