"""One of SGLang's models, as the serving core calls it."""

from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.layers.rotary_embedding.rope_variant import Phi3LongRoPEScaledRotaryEmbedding
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from torch import Tensor

from ..._serving import configs
from ..._serving.attention import Attention, Layer
from ..._serving.batches import Batch
from ..._serving.engines import refuse


class _Backend:
    # Some models fetch it, to write to it in their own kernels on a GPU.
    token_to_kv_pool = None

    def __init__(self, attention: Attention, layers: dict[int, Layer]) -> None:
        self._attention, self._layers = attention, layers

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
                "cross-attention": layer.is_cross_attention,
                "layers that share a KV cache": key is None or not save_kv_cache,
                "attention heads of several sizes": layer.qk_head_dim != layer.v_head_dim,
            }
            | {f"attention with {name}": extra is not None for name, extra in extras.items()}
        )
        query = query.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        return self._attention(self._layers[layer.layer_id], query, key, value).flatten(1)


def _use_one_rope_table(module: Any, length: int) -> None:
    """SGLang's LongRoPE picks a table for each batch, and misreads the position between the two."""
    for rope in module.modules():
        if (
            isinstance(rope, Phi3LongRoPEScaledRotaryEmbedding)
            and length > rope.original_max_position_embeddings
        ):
            rope.long_short_cos_sin_cache = rope.long_cos_sin_cache
            rope.original_max_position_embeddings = 0


class Body:
    """A model's layers, up to its head."""

    def __init__(self, module: Any, config: Any) -> None:
        self.module = module
        _use_one_rope_table(module, config.context_len)
        layers = [layer for layer in module.modules() if isinstance(layer, RadixAttention)]
        kinds = {layer.attn_type for layer in layers}
        self.is_causal = kinds == {AttentionType.DECODER}
        self.heads, self.features = layers[0].tp_k_head_num, layers[0].head_dim
        # Many of SGLang's classes leave out their model's sliding window.
        windows, self._layers = configs.windows(config.hf_text_config), {}
        for layer in layers:
            number = layer.layer_id
            self._layers[number] = Layer(
                cache=number if self.is_causal else 0,
                scale=layer.scaling,
                # SGLang counts the keys before the query's own, and has -1 for all.
                window=windows[number] if windows else layer.sliding_window_size + 1,
                soft_cap=layer.logit_cap or 0.0,
                **configs.cache_scales(module, number),
            )
        has_windows = any(layer.window for layer in self._layers.values())
        is_two_way = kinds == {AttentionType.ENCODER_ONLY} and not has_windows
        refuse({"this model's two-way attention": not (self.is_causal or is_two_way)})

    def hidden_states(self, batch: Batch, attention: Attention, images: Tensor | None) -> Tensor:
        settings = ForwardBatch(
            forward_mode=ForwardMode.MIXED,
            batch_size=len(batch.single_tiles),
            input_ids=batch.tokens,
            positions=batch.positions,
            req_pool_indices=None,
            seq_lens=None,
            out_cache_loc=None,
            seq_lens_sum=len(batch.tokens),
            token_type_ids=batch.token_types,
        )
        with forward_context(ForwardContext(_Backend(attention, self._layers))):
            return self._forward(batch.tokens, batch.positions, settings)

    def _forward(self, *inputs: Any) -> Tensor:
        states: Tensor = self.module.forward(*inputs)
        return states


class LanguageModel(Body):
    """Takes the model apart where it calls its logits processor."""

    def __init__(self, module: Any, config: Any) -> None:
        super().__init__(module, config)
        refuse({"two-way attention in a model that makes tokens": not self.is_causal})
        self._processor = module.logits_processor
        self._processor.forward = self._note_head
        # The processor would apply it with a Triton kernel.
        self._soft_cap = self._processor.final_logit_softcapping
        self._processor.final_logit_softcapping = None

    def logits(self, hidden_states: Tensor) -> Tensor:
        metadata = LogitsMetadata(forward_mode=ForwardMode.DECODE)
        logits: Tensor = self._processor._get_logits(hidden_states, self._head, metadata)
        return torch.tanh(logits / self._soft_cap) * self._soft_cap if self._soft_cap else logits

    def _note_head(self, _tokens: Tensor, states: Tensor, head: Any, *_: Any, **__: Any) -> Tensor:
        self._head = head
        return states
