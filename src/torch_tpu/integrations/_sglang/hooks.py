"""What SGLang's platform class has no method for, through its registry of hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from ..._serving import engines, memory
from ..._serving.attention import CacheShape

_Original = Callable[..., Any]
MOST_LOGPROBS = 20


def register() -> None:
    hooks: dict[str, Callable[..., Any]] = {
        "distributed.bootstrap.init_parallel_runtime": _start_rank,
        "distributed.parallel_state.GroupCoordinator.all_reduce": _all_reduce,
        "distributed.parallel_state.GroupCoordinator.all_gather_into_tensor": _all_gather,
        "managers.scheduler.Scheduler.init_tp_model_worker": _start_worker,
        "managers.scheduler.Scheduler.get_internal_state": _add_metrics,
        "managers.tokenizer_manager.TokenizerManager._validate_one_request": _validate,
        "mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes": _pool_bytes,
        "mem_cache.memory_pool.ReqToTokenPool.__init__": _table_on_the_host,
    }
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _start_rank(original: _Original, **options: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    engines.become_rank(get_parallel().tp_rank, get_parallel().tp_size)
    original(**options)


# SGLang wraps these two in custom ops, inside which a replay could not see them.
def _all_reduce(_: _Original, group: Any, tensor: Tensor) -> Tensor:
    if group.world_size > 1:
        dist.all_reduce(tensor, group=group.cpu_group if tensor.is_cpu else group.device_group)
    return tensor


def _all_gather(_: _Original, group: Any, output: Tensor, input: Tensor) -> None:
    group._all_gather_into_tensor(output, input)


def _start_worker(_: _Original, scheduler: Any) -> None:
    from .worker import TpuWorker

    scheduler.tp_worker = TpuWorker(
        scheduler.server_args, torch.accelerator.current_device_index(), scheduler.nccl_port
    )


def _add_metrics(original: _Original, *args: Any) -> Any:
    answer = original(*args)
    answer.internal_state["tpu_metrics"] = engines.device_report()
    return answer


def _table_on_the_host(original: _Original, pool: Any, **options: Any) -> None:
    original(pool, **options | {"device": "cpu"})


def _pool_bytes(original: _Original, configurator: Any, *args: Any) -> int:
    """In SGLang's terms, which know of no padding in the cache."""
    from sglang.srt.runtime_context import get_parallel, get_schedule

    from .worker import limits_of

    config, schedule = configurator.model_config, get_schedule()
    cache = CacheShape(
        configurator.layer_info.num_effective_layers,
        schedule.page_size,
        config.get_num_kv_heads(get_parallel().tp_size),
        config.head_dim,
        configurator.kv_cache_dtype,
    )
    # It is the same on all ranks, and SGLang lowers it to --max-total-tokens.
    size = int(original(configurator, *args))
    if schedule.max_total_tokens is None:
        limits = limits_of(config, schedule.max_running_requests)
        ours = memory.cache_bytes(cache, limits, config.vocab_size, schedule.mem_fraction_static)
        size = min(size, ours)
    return size * 2 * cache.features // cache.entry_size


def _validate(original: _Original, manager: Any, request: Any, tokens: Any) -> None:
    """Whatever raises later, in the scheduler, ends the server."""
    original(manager, request, tokens)
    params, vocabulary = request.sampling_params, manager.model_config.vocab_size
    options = (
        "input_embeds",
        "positional_embed_overrides",
        "return_sampling_mask",
        "token_ids_logprob",
        "token_indices_to_pool",
    )
    used = {name: getattr(request, name, None) for name in options}
    engines.refuse(used | {"beam_width": params.get("beam_width") is not None}, ValueError)
    engines.check_tokens(tokens or (), vocabulary, "The prompt")
    engines.check_tokens(params.get("stop_token_ids") or (), vocabulary, "stop_token_ids")
    if not 0 <= (request.top_logprobs_num or 0) <= MOST_LOGPROBS:
        raise ValueError(
            f"The number of top logprobs must be from 0 to {MOST_LOGPROBS}, but it is "
            f"{request.top_logprobs_num}."
        )
    if isinstance(top_k := params.get("top_k"), int) and top_k >= 2**31:
        raise ValueError(f"top_k must be below 2**31, but it is {top_k}. Use -1 for no limit.")
