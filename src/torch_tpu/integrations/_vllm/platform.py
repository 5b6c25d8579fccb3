"""Describes the device to vLLM, and refuses what cannot run on it."""

from __future__ import annotations

import os
from typing import Any

import torch
from vllm.exceptions import VLLMValidationError
from vllm.platforms.interface import Platform, PlatformEnum

from ... import _C
from ..._serving.engines import check_page_size, check_tokens, refuse

_tpu = torch.get_device_module("tpu")
# Every step with logprobs reads so many, whatever its requests ask for.
_MOST_LOGPROBS = 1024


class TpuPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "tpu"
    dispatch_key = "PrivateUse1"
    dist_backend = "tpu_dist"
    simple_compile_backend = "eager"
    # The largest of this process's models. vLLM itself checks tokens only if it has a tokenizer.
    _vocabulary = 0

    @classmethod
    def import_kernels(cls) -> None:
        """XLA compiles the layers' PyTorch forms."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, *_: Any, **__: Any) -> str:
        refuse({f"the attention backend {selected_backend}": selected_backend})
        return f"{__package__}.attention.PagedBackend"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        """The front end asks too, and must leave the chip to the worker."""
        return str(_tpu.get_device_name()) if _C.is_open() else "tpu"

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return float(_tpu.memory_allocated(device))

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        _tpu.set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        _tpu.manual_seed_all(seed)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        refuse(_features_of(vllm_config))
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        check_page_size(vllm_config.cache_config.block_size, "--block-size")
        if vllm_config.model_config is not None:
            cls._vocabulary = max(cls._vocabulary, vllm_config.model_config.get_vocab_size())
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.TpuWorker"
        # A forked child cannot use a device that its parent has opened.
        if _C.is_open():
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        options = (
            "logprob_token_ids",
            "prompt_logprob_token_ids",
            "thinking_token_budget",
            "trace_decode_token_ids",
        )
        used = {name: getattr(params, name, None) is not None for name in options}
        refuse(used, VLLMValidationError)
        if cls._vocabulary:
            tokens = processed_inputs.get("prompt_token_ids") or ()
            check_tokens(tokens, cls._vocabulary, "The prompt", VLLMValidationError)


def _features_of(config: Any) -> dict[str, object]:
    model, parallel = config.model_config, config.parallel_config
    features = {
        "LoRA (--enable-lora)": config.lora_config,
        "speculative decoding (--speculative-config)": config.speculative_config,
        "KV transfer (--kv-transfer-config)": config.kv_transfer_config,
        "KV offloading (--kv-offloading-size)": config.cache_config.kv_offloading_size,
        "weight offloading (--cpu-offload-gb)": config.offload_config.uva.cpu_offload_gb,
        "watermarking (--watermark-config)": config.watermark_config,
        "a quantized KV cache (--kv-cache-dtype)": config.cache_config.cache_dtype != "auto",
        "pipeline parallelism (--pipeline-parallel-size)": parallel.pipeline_parallel_size > 1,
        "data parallelism (--data-parallel-size)": parallel.data_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "several hosts (--nnodes)": parallel.nnodes > 1,
        "Ray (--distributed-executor-backend)": parallel.distributed_executor_backend == "ray",
    }
    if model is None:
        return features
    return features | {
        f"quantization ({model.quantization})": model.quantization,
        "pooling and embedding models": model.runner_type != "generate",
        "multimodal models": model.is_multimodal_model,
        "encoder-decoder models": model.is_encoder_decoder,
        "diffusion models": model.is_diffusion,
        "state-space and hybrid models": model.is_attention_free or model.is_hybrid,
        "mixture-of-experts models": model.is_moe,
        "latent attention (MLA)": model.use_mla,
        "chunked local attention": model.attention_chunk_size,
        "prompt embeddings (--enable-prompt-embeds)": model.enable_prompt_embeds,
        "custom logits processors (--logits-processors)": model.logits_processors,
        f"--logprobs-mode {model.logprobs_mode}": model.logprobs_mode != "raw_logprobs",
        f"--max-logprobs outside 0 to {_MOST_LOGPROBS}": not (
            0 <= model.max_logprobs <= _MOST_LOGPROBS
        ),
    }
