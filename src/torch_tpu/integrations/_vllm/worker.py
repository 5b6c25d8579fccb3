"""vLLM's worker: one rank's model and cache."""

import datetime
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from ..._serving import configs, engines, memory
from ..._serving.attention import Attention, CacheShape
from ..._serving.runner import Limits, Pass, Runner
from ..._serving.sampling import Logprobs, Sampler
from .attention import PagedImpl
from .requests import Request, Requests

# vLLM shows only the loggers under its own name.
_logger = init_logger("vllm.torch_tpu")


class _Model:
    def __init__(self, config: Any) -> None:
        self._config = config
        with set_current_vllm_config(config):
            self.module = get_model(vllm_config=config)

    def hidden_states(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        with set_forward_context(attention, self._config):
            states: Tensor = self.module(input_ids=tokens, positions=positions)
        return states

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits: Tensor = self.module.compute_logits(hidden_states)
        return logits


class TpuWorker(WorkerBase):
    def init_device(self) -> None:
        parallel = self.parallel_config
        engines.become_rank(self.local_rank, parallel.world_size)
        self.device = torch.device("tpu", self.local_rank)
        torch.accelerator.set_device_index(self.device)
        seconds = parallel.distributed_timeout_seconds
        init_distributed_environment(
            parallel.world_size,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            "tpu_dist" if parallel.world_size > 1 else "gloo",
            datetime.timedelta(seconds=seconds) if seconds else None,
        )
        ensure_model_parallel_initialized(parallel.tensor_parallel_size, 1)
        set_random_seed(self.model_config.seed)
        self._requests = Requests(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self._model = _Model(self.vllm_config)
        self._layers = self.compilation_config.static_forward_context
        layers = list(self._layers.values())
        engines.refuse(
            {
                f"layers of the type {type(layer).__name__}": True
                for layer in layers
                if not isinstance(getattr(layer, "impl", None), PagedImpl)
            }
        )
        sizes = {(layer.num_kv_heads, layer.head_size, layer.head_size_v) for layer in layers}
        heads, features, value_features = sizes.pop()
        engines.refuse({"attention heads of several sizes": sizes or features != value_features})
        windows = configs.windows(self.model_config.hf_text_config) or []
        for index, layer in enumerate(layers):
            layer.impl.index = index
            if len(windows) == len(layers):
                layer.impl.window = windows[index]
        self._cache = CacheShape(
            len(layers), self.cache_config.block_size, heads, features, self.model_config.dtype
        )

    def get_model(self) -> Any:
        return self._model.module

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        """A layer with a sliding window keeps all its pages too, so one table serves all."""
        cache = self._cache
        spec = FullAttentionSpec(
            block_size=cache.page_size,
            num_kv_heads=cache.heads,
            head_size=cache.entry_size // 2,
            dtype=cache.dtype,
        )
        return dict.fromkeys(self._layers, spec)

    def determine_available_memory(self) -> int:
        fraction = self.cache_config.gpu_memory_utilization
        return self.cache_config.kv_cache_memory_bytes or memory.cache_bytes(
            self._cache, self._limits(), self.vocab_size, fraction
        )

    def update_max_model_len(self, length: int) -> None:
        self.model_config.max_model_len = length

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        pages = self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        sampler = Sampler(
            self.model_config.max_logprobs, renormalizes=True, processed_logprobs=False
        )
        self._runner = Runner(self._model, self._cache, pages, self._limits(), sampler)

    def compile_or_warm_up_model(self) -> Any:
        start = time.monotonic()
        with set_current_vllm_config(self.vllm_config):
            self._runner.warm_up(_logger.info)
        return CompilationTimes(time.monotonic() - start, 0.0)

    def execute_model(self, scheduler_output: Any) -> Any:
        """Starts the forward. The scheduler then works out its grammars while that runs."""
        self._requests.follow(scheduler_output)
        counts = scheduler_output.num_scheduled_tokens
        if not counts:
            return ModelRunnerOutput([], {})
        chunks = [self._requests[name].chunk(count) for name, count in counts.items()]
        self._under_way = counts, self._runner.forward(chunks)
        return None

    def sample_tokens(self, grammar_output: Any) -> Any:
        counts, passes = self._under_way
        del self._under_way
        masks = {}
        if grammar_output is not None:
            names = grammar_output.structured_output_request_ids
            masks = dict(zip(names, grammar_output.grammar_bitmask, strict=True))
        output = ModelRunnerOutput(
            list(counts), {name: i for i, name in enumerate(counts)}, [[] for _ in counts]
        )
        places, rows, samplings, first_row = [], [], [], 0
        for place, (name, count) in enumerate(counts.items()):
            request = self._requests[name]
            if scores := self._score_prompt(request, passes, first_row, count):
                output.prompt_logprobs_dict[name] = scores
            first_row += count
            if request.computed + count == len(request.tokens):
                places.append(place)
                rows.append(first_row - 1)
                samplings.append(request.sampling())
                samplings[-1].allowed = request.allowed(self.vocab_size, masks.get(name))

        tokens, logprobs = self._runner.sample(passes, rows, samplings)
        for place, token in zip(places, tokens, strict=True):
            output.sampled_token_ids[place].append(token)
            self._requests[output.req_ids[place]].tokens.append(token)
        if logprobs is not None:
            # vLLM wants a row for every request, and reads only those that have a token.
            nearest = np.searchsorted(places, range(len(counts))).clip(max=len(places) - 1)
            output.logprobs = LogprobsLists(*(array[nearest] for array in logprobs))
        return output

    def tpu_metrics(self) -> dict[str, Any]:
        """For `collective_rpc`."""
        return engines.device_report()

    def reset_encoder_cache(self) -> None:
        """No model with an encoder is served."""

    def _limits(self) -> Limits:
        scheduler = self.scheduler_config
        return Limits(
            scheduler.max_num_batched_tokens,
            scheduler.max_num_seqs,
            self.model_config.max_model_len,
        )

    def _score_prompt(self, request: Request, passes: list[Pass], row: int, count: int) -> Any:
        """The logprobs of the whole prompt, in the step that ends it."""
        if request.scores is None:
            return None
        # After a preemption, some are known already.
        done = max(sum(len(part.ranks) for part in request.scores), request.computed)
        end = request.computed + count
        if targets := request.tokens[done + 1 : min(end + 1, request.prompt_length)]:
            request.scores.append(
                self._runner.score(passes, row + done - request.computed, targets)
            )
        if end < request.prompt_length:
            return None
        parts, request.scores = request.scores, None
        asked = request.params.prompt_logprobs
        width = 1 + (self.vocab_size if asked == -1 else asked)
        if not parts:
            return LogprobsTensors.empty_cpu(0, width)
        tokens, values, ranks = Logprobs.joined(parts)
        arrays = tokens[:, :width].copy(), values[:, :width].copy(), ranks
        return LogprobsTensors(*map(torch.from_numpy, arrays))
