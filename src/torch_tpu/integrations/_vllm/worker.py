"""vLLM's worker: one rank's model and cache."""

import datetime
import time
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.logger import init_logger
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from ..._serving import engines, memory
from ..._serving.adapters import Adapters, BadAdapter, MissingAdapter
from ..._serving.generation import Generator
from ..._serving.pooling import Pooler
from ..._serving.runner import Limits, Setup
from ..._serving.sampling import Sampler
from ..._serving.speculation import Drafter
from . import images, pooling
from .model import Model
from .requests import Requests
from .steps import GeneratingSteps, Inputs, PoolingSteps

# vLLM shows only the loggers under its own name.
_logger = init_logger("vllm.torch_tpu")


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

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        model = self._model = Model(self.vllm_config)
        self._task, self._head = "generate", None
        if self.model_config.runner_type == "pooling":
            self._task, self._head = pooling.task_and_head(model.module, self.model_config)
        self._adapters = self._drafter = None
        if lora := self.lora_config:
            self._adapters = Adapters(self.model_config.dtype, lora.max_loras, lora.max_lora_rank)
            decoder = getattr(model.module, "language_model", model.module)
            self._adapters.attach(decoder, lora.target_modules)
        if drafts := self.speculative_config:
            lengths = drafts.prompt_lookup_min, drafts.prompt_lookup_max
            self._drafter = Drafter(drafts.num_speculative_tokens, *lengths)
        self._inputs = Inputs(Requests(self.model_config.seed), self._adapters, model.encode)

    def get_model(self) -> Any:
        return self._model.module

    def get_supported_tasks(self) -> tuple[str, ...]:
        return (self._task,)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        cache, specs = self._model.cache_shape(1), {}
        sizes = {
            "block_size": cache.page_size,
            "num_kv_heads": cache.heads,
            "head_size": cache.entry_size // 2,
            "dtype": cache.dtype,
        }
        for name, layer in self._model.layers.items() if self._model.is_causal else ():
            window = layer.impl.layer.window
            specs[name] = (
                SlidingWindowSpec(**sizes, sliding_window=window)
                if 0 < window < self.model_config.max_model_len
                else FullAttentionSpec(**sizes)
            )
        return specs

    def determine_available_memory(self) -> int:
        cache = self._model.cache_shape(len(self._model.layers))
        return self.cache_config.kv_cache_memory_bytes or memory.cache_bytes(
            cache, self._limits(), self.vocab_size, self.cache_config.gpu_memory_utilization
        )

    def update_max_model_len(self, length: int) -> None:
        self.model_config.max_model_len = length

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """Groups take their pages from one pool, so the n-th layers of all share a cache."""
        model, pages = self._model, kv_cache_config.num_blocks
        self.cache_config.num_gpu_blocks = pages
        groups = [group.layer_names for group in kv_cache_config.kv_cache_groups]
        for group, names in enumerate(groups):
            for cache, impl in enumerate(model.layers[name].impl for name in names):
                impl.layer = impl.layer._replace(cache=cache, group=group)
        shape = images.pixel_shape(self.model_config)
        setup = Setup(
            cache=model.cache_shape(max(map(len, groups), default=1)),
            pages=pages if model.is_causal else None,
            limits=self._limits(),
            groups=max(len(groups), 1),
            adapters=self._adapters,
            image=model.encode(torch.zeros(shape)) if shape else None,
        )
        self._runner: Any
        self._steps: Any
        if self._head:
            self._runner = Pooler(model, setup, self._head)
            self._steps = PoolingSteps(self._inputs, self._runner)
            return
        most = self.model_config.max_logprobs
        sampler = Sampler(most, renormalizes=True, processed_logprobs=False)
        self._runner = Generator(model, setup, sampler)
        self._steps = GeneratingSteps(self._inputs, self._runner, self._drafter, self.vocab_size)

    def compile_or_warm_up_model(self) -> Any:
        start = time.monotonic()
        with set_current_vllm_config(self.vllm_config):
            self._runner.warm_up(_logger.info)
        return CompilationTimes(time.monotonic() - start, 0.0)

    def execute_model(self, scheduler_output: Any) -> Any:
        return self._steps.execute(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._steps.sample(grammar_output)

    def take_draft_token_ids(self) -> Any:
        return self._steps.drafts(self.model_config.max_model_len)

    def reset_encoder_cache(self) -> None:
        self._inputs.embeddings.clear()

    def tpu_metrics(self) -> dict[str, Any]:
        """For `collective_rpc`."""
        return engines.device_report()

    def tpu_load_adapter(self, number: int, path: str, anew: bool) -> tuple[bool, str] | None:
        """Returns whether the adapter is missing, and why it failed, if it did.

        vLLM would stop at the first rank that raises, and leave the others' answers unread.
        """
        if self._adapters is None:
            return False, "LoRA is off. Start the server with --enable-lora."
        try:
            if anew or number not in self._adapters.names():
                self._adapters.load(number, path)
        except BadAdapter as error:
            return isinstance(error, MissingAdapter), str(error)
        return None

    def add_lora(self, request: Any) -> bool:
        return not self.tpu_load_adapter(
            request.lora_int_id, request.lora_path, request.load_inplace
        )

    def remove_lora(self, lora_id: int) -> bool:
        return self._adapters is not None and self._adapters.unload(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        """The host keeps every adapter in any case."""
        return lora_id in self.list_loras()

    def list_loras(self) -> set[int]:
        return self._adapters.names() if self._adapters else set()

    def _limits(self) -> Limits:
        sequences = self.scheduler_config.max_num_seqs
        return Limits(
            self.scheduler_config.max_num_batched_tokens,
            sequences,
            self.model_config.max_model_len,
            self._drafter.rows(sequences) if self._drafter else 0,
        )
