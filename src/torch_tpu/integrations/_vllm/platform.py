"""Describes the device to vLLM, and refuses what cannot run on it."""

import functools
import importlib.metadata
import os
from typing import Any

import torch
from vllm.exceptions import VLLMValidationError
from vllm.platforms.interface import Platform, PlatformEnum

from ... import _C
from ..._patches import on_request
from ..._patches.patch import wrap
from ..._serving import checkpoints, configs, engines
from ..._serving.engines import check_page_size, check_tokens, refuse
from . import images

_tpu = torch.get_device_module("tpu")
# Every step with logprobs reads so many, whatever its requests ask for.
_MOST_LOGPROBS = 1024
FLOAT8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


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
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """`check_and_update_config` has settled it."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        _take_over_quantization()
        # vLLM's servers would listen on every interface.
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
            if images.pixel_shape(model):
                _check_images()
        if vllm_config.lora_config:
            _check_adapters()
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        cache = vllm_config.cache_config
        is_float8 = cache.cache_dtype in FLOAT8_CACHES
        if not cache.user_specified_block_size:
            cache.block_size = engines.least_page_size(is_float8)
        check_page_size(cache.block_size, is_float8, "--block-size")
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
        refuse(used | {f"{kind} inputs": kind not in ("token", "multimodal")}, VLLMValidationError)
        _check_prompts_against_the_model()


@functools.cache
def _check_prompts_against_the_model() -> None:
    """vLLM admits all of a tokenizer's tokens, and tells the platform nothing of the model."""
    from vllm.v1.engine.input_processor import InputProcessor

    def within_vocabulary(validate: Any, self: Any, prompt: Any, prompt_type: str) -> None:
        vocabulary = self.model_config.get_vocab_size()
        check_tokens(prompt["prompt_token_ids"], vocabulary, "The prompt", VLLMValidationError)
        images.check_pixels(prompt, self.model_config)
        validate(self, prompt, prompt_type)

    on_request.VLLM_PROMPTS.apply(
        lambda: wrap(InputProcessor, "_validate_model_input", within_vocabulary)
    )


@functools.cache
def _take_over_quantization() -> None:
    """vLLM's own classes for it would ask for a GPU's kernels and dtypes."""
    from vllm.config import ModelConfig

    def settle(_: Any, model: Any) -> None:
        checkpoints.settle_method(model.hf_config, model.quantization)
        model.quantization = None

    on_request.VLLM_QUANTIZATION.apply(lambda: wrap(ModelConfig, "_verify_quantization", settle))


@functools.cache
def _check_images() -> None:
    from vllm.multimodal.media.image import ImageMediaIO
    from vllm.multimodal.parse import MultiModalDataParser

    def install() -> None:
        wrap(ImageMediaIO, "load_bytes", images.as_the_requests_fault)
        wrap(MultiModalDataParser, "_parse_image_data", images.within_aspect_ratio)

    on_request.VLLM_IMAGES.apply(install)


@functools.cache
def _check_adapters() -> None:
    from . import adapters

    on_request.VLLM_ADAPTERS.apply(adapters.install)


def _features_of(config: Any) -> dict[str, object]:
    model, parallel = config.model_config, config.parallel_config
    cache, drafts = config.cache_config, getattr(config.speculative_config, "method", "ngram")
    features = {
        f"speculative decoding other than ngram ({drafts})": drafts != "ngram",
        "adapters on a vision tower": getattr(config.lora_config, "enable_tower_connector_lora", 0),
        "KV transfer (--kv-transfer-config)": config.kv_transfer_config,
        "KV offloading (--kv-offloading-size)": cache.kv_offloading_size,
        "weight offloading (--cpu-offload-gb)": config.offload_config.uva.cpu_offload_gb,
        "watermarking (--watermark-config)": config.watermark_config,
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype not in ("auto", *FLOAT8_CACHES),
        "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        "expert parallelism (--enable-expert-parallel)": parallel.enable_expert_parallel,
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
        f"vLLM's own quantization ({model.quantization})": model.quantization,
        "--quantization-config": model.quantization_config
        and not checkpoints.method_of(model.hf_config),
        "--enable-return-routed-experts": getattr(model, "enable_return_routed_experts", False),
        "encoder-decoder models": model.is_encoder_decoder,
        "diffusion models": model.is_diffusion,
        "state-space and hybrid models": model.is_attention_free or model.is_hybrid,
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
