"""Leads vLLM's attention layers to the serving core's."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from ..._serving.attention import Attention, Layer
from ..._serving.engines import refuse


class PagedBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedImpl]:
        return PagedImpl

    @staticmethod
    def get_builder_cls() -> type:
        """The core makes the metadata, but an encoder's layers need a class to derive from."""
        return object


class PagedImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **extras: Any,
    ) -> None:
        refuse(
            {
                "ALiBi": alibi_slopes is not None,
                f"{attn_type} attention": attn_type
                not in (AttentionType.DECODER, AttentionType.ENCODER_ONLY),
                "layers that share a KV cache": kv_sharing_target_layer_name,
            }
            | {f"attention with {name}": value is not None for name, value in extras.items()}
        )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        # The worker fills in the rest.
        self.layer = Layer(0, scale, sliding_window or 0, logits_soft_cap or 0.0)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attention: Attention,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        return output.copy_(attention(self.layer, query, key, value))
