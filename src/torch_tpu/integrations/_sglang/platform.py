"""Describes the device to SGLang, and settles its arguments."""

import json
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from ... import _settings
from ..._serving.engines import (
    check_event_endpoint,
    check_page_size,
    keep_to_loopback,
    least_page_size,
    refuse,
)

_tpu = torch.get_device_module("tpu")
# Under any other name, SGLang's scheduler keeps its books with Triton kernels.
_ATTENTION_NAME = "torch_native"
_DEFAULTS = {
    "max_running_requests": 256,
    "chunked_prefill_size": 2048,
    "mem_fraction_static": 0.9,
}
_FLOAT8_CACHES = ("fp8_e4m3", "fp8_e5m2")
# With the last known token, they fill a bucket.
_DRAFT_TOKENS = 8
_UNSUPPORTED_OPTIONS = (
    "cpu_offload_gb",
    "dllm_algorithm",
    "enable_custom_logit_processor",
    "enable_deterministic_inference",
    "enable_dp_attention",
    "enable_eplb",
    "enable_hierarchical_cache",
    "enable_lmcache",
    "enable_lora_overlap_loading",
    "enable_memory_saver",
    "enable_mis",
    "enable_pdmux",
    "enable_return_hidden_states",
    "enable_return_routed_experts",
    "grpc_mode",
    "quantization_param_path",
    "return_hidden_states_mode",
    "smg_grpc_mode",
    "speculative_adaptive",
    "speculative_ngram_external_corpus_path",
    "use_ray",
)
# With the one value that each may have.
_FIXED_OPTIONS = {
    "attention_backend": _ATTENTION_NAME,
    "attn_cp_size": 1,
    "base_gpu_id": 0,
    "dcp_size": 1,
    "decode_attention_backend": _ATTENTION_NAME,
    "disaggregation_mode": "null",
    "dp_size": 1,
    "ep_size": 1,
    "gpu_id_step": 1,
    "moe_a2a_backend": "none",
    "moe_runner_backend": "auto",
    "nnodes": 1,
    "pp_size": 1,
    "prefill_attention_backend": _ATTENTION_NAME,
}


class TpuPlatform(SRTPlatform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "tpu"

    def apply_server_args_defaults(self, server_args: Any) -> None:
        if server_args.device != "tpu":
            raise ValueError(
                f'SGLang chose the "tpu" platform before it read --device {server_args.device}. '
                "Set TORCH_TPU_PLATFORM=none to use that device."
            )
        refuse({_flag(name): getattr(server_args, name) for name in _UNSUPPORTED_OPTIONS})
        # Like the gRPC mode, it would hand the scheduler requests that we have not checked.
        refuse({"SGLANG_RUST_SERVER": envs.SGLANG_RUST_SERVER.get()})
        keep_to_loopback()
        events = json.loads(server_args.kv_events_config or "{}")
        if events.get("publisher") == "zmq":
            check_event_endpoint("endpoint" in events)
        for name, only in _FIXED_OPTIONS.items():
            value = getattr(server_args, name)
            refuse({f"{_flag(name)} {value}": value not in (None, only)})
        for name, default in _DEFAULTS.items():
            if getattr(server_args, name) is None:
                setattr(server_args, name, default)
        _settle_cache(server_args)
        if server_args.speculative_algorithm:
            _settle_drafts(server_args)
        server_args.attention_backend = _ATTENTION_NAME
        server_args.sampling_backend = "pytorch"
        server_args.disable_custom_all_reduce = True
        # SGLang gives an outside platform one pool, so sliding windows keep all their pages.
        server_args.disable_hybrid_swa_memory = True
        # A scheduler that spins would take a core from the device.
        if _settings.current().lowered_for.shares_host:
            server_args.sleep_on_idle = True

    def get_default_attention_backend(self) -> str:
        return _ATTENTION_NAME

    def get_mha_kv_pool_cls(self) -> type:
        from .pools import KVPool

        return KVPool

    def get_paged_allocator_cls(self) -> type:
        from .pools import HostAllocator

        return HostAllocator

    def get_compile_backend(self, mode: str | None = None) -> str:
        return "eager"

    def get_torch_distributed_backend_str(self) -> str:
        return "tpu_dist"

    def get_device(self, device_id: int | None = None) -> str:
        return "tpu" if device_id is None else f"tpu:{device_id}"

    def set_device(self, device: torch.device) -> None:
        _tpu.set_device(device)

    def get_device_name(self, device_id: int = 0) -> str:
        return str(_tpu.get_device_name())

    def get_device_total_memory(self, device_id: int = 0) -> int:
        """Unknown to the front end, which asks too, and must leave the chips to the schedulers."""
        return int(_tpu.mem_get_info()[1]) if torch.distributed.is_initialized() else 0

    def get_available_memory(self, device_id: int = 0) -> tuple[int, int]:
        free, total = _tpu.mem_get_info()
        return free, total

    def get_current_memory_usage(self, device: torch.device | None = None) -> float:
        return float(_tpu.memory_allocated())

    def synchronize(self) -> None:
        _tpu.synchronize()

    def get_torch_profiler_activity_str(self) -> str:
        return "TPU"

    def get_torch_profiler_activity(self) -> torch.profiler.ProfilerActivity:
        return torch.profiler.ProfilerActivity.PrivateUse1


def _settle_cache(server_args: Any) -> None:
    dtype = server_args.kv_cache_dtype
    refuse({f"--kv-cache-dtype {dtype}": dtype not in ("auto", *_FLOAT8_CACHES)})
    server_args.page_size = server_args.page_size or least_page_size(dtype in _FLOAT8_CACHES)
    check_page_size(server_args.page_size, dtype in _FLOAT8_CACHES, "--page-size")


def _settle_drafts(server_args: Any) -> None:
    """The drafts are one chain, which the host makes from the tokens of the step before."""
    algorithm = server_args.speculative_algorithm
    refuse({f"--speculative-algorithm {algorithm}": algorithm.upper() != "NGRAM"})
    count = server_args.speculative_num_draft_tokens or _DRAFT_TOKENS
    if count < 2:
        raise ValueError(f"--speculative-num-draft-tokens must be at least 2, but it is {count}.")
    server_args.speculative_num_draft_tokens, server_args.speculative_num_steps = count, count - 1
    server_args.speculative_eagle_topk = 1
    server_args.disable_overlap_schedule, server_args.enable_mixed_chunk = True, False


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
