"""One of SGLang's models, as the serving core calls it."""

from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.layers.rotary_embedding.rope_variant import Phi3LongRoPEScaledRotaryEmbedding
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from torch import Tensor

from ..._serving import configs
from ..._serving.attention import Attention
from ..._serving.engines import refuse


class _Backend:
    def __init__(self, attention: Attention, windows: list[int] | None) -> None:
        self._attention, self._windows = attention, windows

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool,
        **extras: Any,
    ) -> Tensor:
        refuse(
            {
                "attention that is not causal": layer.attn_type != AttentionType.DECODER,
                "cross-attention": layer.is_cross_attention,
                "layers that share a KV cache": key is None or not save_kv_cache,
                "attention heads of several sizes": layer.qk_head_dim != layer.v_head_dim,
            }
            | {f"attention with {name}": extra is not None for name, extra in extras.items()}
        )
        # SGLang counts the keys before the query's own, and has -1 for all.
        window = self._windows[layer.layer_id] if self._windows else layer.sliding_window_size + 1
        return self._attention(
            layer.layer_id,
            query.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim),
            key,
            value,
            scale=layer.scaling,
            window=window,
            soft_cap=layer.logit_cap or 0.0,
        ).flatten(1)


def _use_one_rope_table(module: Any, length: int) -> None:
    """SGLang's LongRoPE picks a table for each batch, and misreads the position between the two."""
    for rope in module.modules():
        if (
            isinstance(rope, Phi3LongRoPEScaledRotaryEmbedding)
            and length > rope.original_max_position_embeddings
        ):
            rope.long_short_cos_sin_cache = rope.long_cos_sin_cache
            rope.original_max_position_embeddings = 0


class Model:
    """Takes the model apart where it calls its logits processor."""

    def __init__(self, module: Any, config: Any) -> None:
        self.module, self._processor = module, module.logits_processor
        # Many of SGLang's classes leave out their model's sliding window.
        self._windows = configs.windows(config.hf_text_config)
        _use_one_rope_table(module, config.context_len)
        self._processor.forward = self._note_head
        # The processor would apply it with a Triton kernel.
        self._soft_cap = self._processor.final_logit_softcapping
        self._processor.final_logit_softcapping = None

    def hidden_states(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        batch = ForwardBatch(
            forward_mode=ForwardMode.MIXED,
            batch_size=len(attention.batch.pages),
            input_ids=tokens,
            positions=positions,
            req_pool_indices=None,
            seq_lens=None,
            out_cache_loc=None,
            seq_lens_sum=len(tokens),
        )
        with forward_context(ForwardContext(_Backend(attention, self._windows))):
            states: Tensor = self.module.forward(tokens, positions, batch)
        return states

    def logits(self, hidden_states: Tensor) -> Tensor:
        metadata = LogitsMetadata(forward_mode=ForwardMode.DECODE)
        logits: Tensor = self._processor._get_logits(hidden_states, self._head, metadata)
        return torch.tanh(logits / self._soft_cap) * self._soft_cap if self._soft_cap else logits

    def _note_head(self, _tokens: Tensor, states: Tensor, head: Any, *_: Any, **__: Any) -> Tensor:
        self._head = head
        return states
