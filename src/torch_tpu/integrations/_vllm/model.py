"""One of vLLM's models, as the serving core calls it."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models.utils import WeightsMapper

from ..._serving import checkpoints, configs, weights
from ..._serving.attention import Attention, CacheShape
from ..._serving.batches import Batch
from ..._serving.engines import refuse
from ..._serving.tracing import TracedFunction
from .attention import PagedImpl
from .experts import TpuMoERunner
from .platform import FLOAT8_CACHES

# transformers now saves a vision tower without the level that vLLM still has.
_TOWER_NAMES = {re.compile(r"vision_tower\.(?!vision_model\.)"): "vision_tower.vision_model."}


def _load(config: Any) -> Any:
    method, loader = (
        checkpoints.method_of(config.model_config.hf_config),
        get_model_loader(config.load_config),
    )
    create = loader.create_model

    def create_model(*args: Any, **options: Any) -> Any:
        module = create(*args, **options)
        if config.model_config.is_multimodal_model:
            module.hf_to_vllm_mapper |= WeightsMapper(orig_to_new_regex=_TOWER_NAMES)
        weights.take_over_loading(module, method, config.parallel_config.tensor_parallel_size)
        return module

    loader.create_model = create_model
    with set_current_vllm_config(config):
        module = loader.load_model(vllm_config=config, model_config=config.model_config)
    weights.check_loaded(module, method)
    return module


class Model:
    def __init__(self, config: Any) -> None:
        self._config, self.module = config, _load(config)
        self._takes_types = "token_type_ids" in inspect.signature(self.module.forward).parameters
        self._encode = TracedFunction(self._embeddings_of)
        # The attention layers, by name.
        self.layers: dict[str, Any] = {}
        for name, layer in config.compilation_config.static_forward_context.items():
            if isinstance(getattr(layer, "impl", None), PagedImpl):
                self.layers[name] = layer
            elif not isinstance(layer, TpuMoERunner):
                refuse({f"layers of the type {type(layer).__name__}": True})
        self._settle_layers()

    def _settle_layers(self) -> None:
        layers = list(self.layers.values())
        windows = configs.windows(self._config.model_config.hf_text_config) or []
        for index, layer in enumerate(layers):
            scales = configs.cache_scales(self.module, index)
            window = windows[index] if len(windows) == len(layers) else layer.impl.layer.window
            layer.impl.layer = layer.impl.layer._replace(window=window, **scales)
        kinds = {layer.attn_type for layer in layers}
        sizes = {(layer.num_kv_heads, layer.head_size, layer.head_size_v) for layer in layers}
        self.is_causal = kinds == {"decoder"}
        self._heads, self._features, value_features = sizes.pop()
        has_windows = any(layer.impl.layer.window for layer in layers)
        refuse(
            {
                "attention heads of several sizes": sizes or self._features != value_features,
                "two-way attention in only some layers": len(kinds) > 1,
                "two-way attention with a sliding window": has_windows and not self.is_causal,
            }
        )

    def cache_shape(self, layers: int) -> CacheShape:
        cache, dtype = self._config.cache_config, self._config.model_config.dtype
        stored = FLOAT8_CACHES.get(cache.cache_dtype, dtype) if self.is_causal else dtype
        return CacheShape(layers, cache.block_size, self._heads, self._features, stored)

    def hidden_states(self, batch: Batch, attention: Attention, images: Tensor | None) -> Tensor:
        inputs = {"input_ids": batch.tokens, "positions": batch.positions}
        if self._takes_types:
            inputs["token_type_ids"] = batch.token_types
        if images is not None:
            words = self.module.embed_input_ids(batch.tokens)
            inputs["inputs_embeds"] = torch.where(batch.is_image[:, None] > 0, images, words)
        with set_forward_context(attention, self._config):
            states: Tensor = self.module(**inputs)
        return states

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits: Tensor = self.module.compute_logits(hidden_states)
        return logits

    def encode(self, pixels: Tensor) -> Tensor:
        """An image's embeddings. The processor gives all images one size."""
        dtype = self._config.model_config.dtype
        embeddings: Tensor = self._encode(pixels.to(dtype).contiguous().to("tpu"))
        return embeddings

    def _embeddings_of(self, pixels: Tensor) -> Tensor:
        embeddings: Tensor = self.module.embed_multimodal(pixel_values=pixels[None])[0]
        return embeddings.clone(memory_format=torch.contiguous_format)
