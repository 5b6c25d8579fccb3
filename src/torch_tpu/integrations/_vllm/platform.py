"""Describes the device to vLLM, and refuses what cannot run on it."""

import functools
import importlib.metadata
import os
from typing import Any

import torch
from vllm.exceptions import VLLMValidationError
from vllm.platforms.interface import Platform, PlatformEnum

from ... import _C
from ..._patches.on_request import VLLM_PROMPTS
from ..._patches.patch import wrap
from ..._serving import configs, engines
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
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """vLLM's servers would listen on every interface."""
        if parser is not None:
            parser.set_defaults(host=engines.LOOPBACK)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        refuse(_features_of(vllm_config))
        engines.keep_to_loopback()
        events = vllm_config.kv_events_config
        if events and events.enable_kv_cache_events and events.publisher == "zmq":
            # By identity, since the user may have asked for the same address.
            engines.check_event_endpoint(events.endpoint is not type(events).endpoint)
        if (model := vllm_config.model_config) is not None:
            asked = model.original_max_model_len not in (None, -1)
            model.max_model_len = configs.settle_rope(
                model.hf_text_config, model.max_model_len, asked, "--max-model-len"
            )
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        check_page_size(vllm_config.cache_config.block_size, "--block-size")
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
        kind = processed_inputs["type"]
        refuse(used | {f"{kind} inputs": kind != "token"}, VLLMValidationError)
        _check_prompts_against_the_model()


@functools.cache
def _check_prompts_against_the_model() -> None:
    """vLLM admits all of a tokenizer's tokens, and tells the platform nothing of the model."""
    from vllm.v1.engine.input_processor import InputProcessor

    def within_vocabulary(validate: Any, self: Any, prompt: Any, prompt_type: str) -> None:
        vocabulary = self.model_config.get_vocab_size()
        check_tokens(prompt["prompt_token_ids"], vocabulary, "The prompt", VLLMValidationError)
        validate(self, prompt, prompt_type)

    VLLM_PROMPTS.apply(lambda: wrap(InputProcessor, "_validate_model_input", within_vocabulary))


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
    for plugin in importlib.metadata.entry_points(group="vllm.logits_processors"):
        features[f"custom logits processors (the installed plugin {plugin.value})"] = True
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
        "sampling masks (--return-sampling-mask)": model.return_sampling_mask,
        f"--logprobs-mode {model.logprobs_mode}": model.logprobs_mode != "raw_logprobs",
        f"--max-logprobs outside 0 to {_MOST_LOGPROBS}": not (
            0 <= model.max_logprobs <= _MOST_LOGPROBS
        ),
    }
