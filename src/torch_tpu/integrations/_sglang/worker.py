"""SGLang's worker: one rank's model and cache."""

import dataclasses
import logging
import random
from typing import Any

from sglang.srt.layers.sampler import SGLANG_RETURN_ORIGINAL_LOGPROB
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.runtime_context import get_schedule, get_spec

from ..._serving import checkpoints, weights
from ..._serving.attention import CacheShape
from ..._serving.engines import refuse
from ..._serving.generation import Generator
from ..._serving.pooling import Pooler
from ..._serving.runner import Limits, Setup
from ..._serving.sampling import Sampler
from ..._serving.speculation import Drafter
from . import steps
from .model import LanguageModel
from .pooling import PoolingModel
from .requests import MOST_LOGPROBS

_logger = logging.getLogger(__name__)
# One token that matches says too little to be worth a step's extra rows.
_SHORTEST_MATCH = 2


def _drafter() -> Drafter | None:
    settings = get_spec()
    if settings.speculative_algorithm is None:
        return None
    # SGLang counts the last known token too.
    count = settings.speculative_num_draft_tokens - 1
    return Drafter(count, _SHORTEST_MATCH, settings.speculative_ngram_max_trie_depth)


def limits_of(model_config: Any, requests: int) -> Limits:
    chunk, drafter = get_schedule().chunked_prefill_size, _drafter()
    tokens = chunk if chunk and chunk > 0 else model_config.context_len
    drafts = drafter.rows(requests) if drafter else 0
    return Limits(max(tokens, requests + drafts), requests, model_config.context_len, drafts)


class TpuWorker(TpModelWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The scheduler makes its tensors on this device.
        self.device = "cpu"

    def _init_model_config(self) -> None:
        super()._init_model_config()
        refuse(_features_of(self.model_config))

    def init_cuda_graphs(self, capture_decode_cuda_graph: bool = True) -> None:
        stock, config = self.model_runner, self.model_config
        stock.decode_cuda_graph_runner = stock.prefill_cuda_graph_runner = None
        weights.check_loaded(stock.model, checkpoints.method_of(config.hf_config))
        pool, adapters = stock.token_to_kv_pool, getattr(stock.lora_manager, "adapters", None)
        limits = limits_of(config, stock.max_running_requests)
        setup = Setup(pool.shape, pool.pages, limits, adapters=adapters)
        self._chunker = steps.Chunker(stock.page_size, adapters)
        if config.is_generation:
            self._start_generating(setup)
            return
        model = self._model = PoolingModel(stock.model, config)
        if not model.is_causal:
            cache = CacheShape(1, stock.page_size, model.heads, model.features, config.dtype)
            setup = dataclasses.replace(setup, cache=cache, pages=None)
        self._pooler = Pooler(model, setup, model.head)
        self._pooler.warm_up(_logger.info)

    def _start_generating(self, setup: Setup) -> None:
        config = self.model_config
        sampler = Sampler(
            MOST_LOGPROBS,
            renormalizes=False,
            processed_logprobs=True,
            tempered_logprobs=not SGLANG_RETURN_ORIGINAL_LOGPROB,
        )
        generator = Generator(LanguageModel(self.model_runner.model, config), setup, sampler)
        generator.warm_up(_logger.info)
        sizes, seeds = (config.vocab_size, config.context_len), random.Random(self.random_seed)
        self._steps = steps.GeneratingSteps(self._chunker, generator, _drafter(), *sizes, seeds)

    def forward_batch_generation(self, batch: Any, **_: Any) -> Any:
        return self._steps(batch)

    def forward_batch_embedding(self, batch: Any) -> Any:
        """The second result says whether a CUDA graph ran."""
        return steps.pool(batch, self._chunker, self._pooler, self._model), False

    def on_verify_complete_cpu(self, *_: Any, **__: Any) -> None:
        """The scheduler tells a worker that checks drafts how many were right."""


def _features_of(config: Any) -> dict[str, object]:
    layer_types = getattr(config.hf_text_config, "layer_types", None)
    kinds = set(layer_types or ()) - {"full_attention", "sliding_attention"}
    return {
        "multimodal models, in SGLang": config.is_multimodal,
        "encoder-decoder models": config.is_encoder_decoder,
        "latent attention (MLA)": config.attention_arch.name == "MLA",
        "chunked local attention": config.attention_chunk_size,
        f"layers of the types {sorted(kinds)}": kinds,
    }
