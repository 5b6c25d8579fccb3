"""What SGLang's platform class has no method for, through its registry of hooks."""

import atexit
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from ..._serving import checkpoints, configs, engines, memory, weights
from ..._serving.attention import CacheShape
from . import experts, requests

_Original = Callable[..., Any]
_STORE = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"


def register() -> None:
    hooks: dict[str, Callable[..., Any]] = {
        "arg_groups.speculative_hook._handle_ngram": _settled_already,
        "configs.model_config.ModelConfig._derive_context_length": _settle_length,
        "configs.model_config.ModelConfig._verify_quantization": _settle_quantization,
        "distributed.bootstrap.init_parallel_runtime": _start_rank,
        "distributed.parallel_state.GroupCoordinator.all_reduce": _all_reduce,
        "distributed.parallel_state.GroupCoordinator.all_gather_into_tensor": _all_gather,
        "entrypoints.engine.Engine._launch_scheduler_processes": _meet_in_a_file,
        "layers.moe.fused_moe_triton.layer.FusedMoE.run_moe_core": experts.mix,
        "layers.moe.topk.TopK.forward_native": experts.route,
        "managers.io_struct.GenerateReqInput.normalize_batch_and_arguments": requests.normalize,
        "managers.multi_tokenizer_mixin.write_data_for_multi_tokenizer": _hook_the_front_ends,
        "managers.scheduler.Scheduler.init_tp_model_worker": _start_worker,
        "managers.scheduler.Scheduler.get_internal_state": _add_metrics,
        "managers.scheduler.Scheduler.maybe_init_draft_worker": _no_draft_worker,
        "managers.tokenizer_manager.TokenizerManager._dispatch_to_scheduler": requests.send,
        "managers.tokenizer_manager.TokenizerManager._validate_one_request": requests.validate,
        "mem_cache.allocation.assign_req_to_token_pool_func": _assign_slots,
        "mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes": _pool_bytes,
        "mem_cache.memory_pool.ReqToTokenPool.__init__": _table_on_the_host,
        "model_executor.model_runner.ModelRunner.init_lora_manager": _manage_adapters,
        "model_loader.loader._initialize_model": _build_model,
    }
    for name in requests.REFUSED_CONTROLS:
        hooks[f"managers.tokenizer_manager.TokenizerManager.{name}"] = requests.refuse_control
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
    gated_sum = "sglang.kernels.ops.elementwise.elementwise.fused_gate_sigmoid_mul_add"
    HookRegistry.register(gated_sum, experts.add_shared, HookType.AROUND)


def _settle_length(original: _Original, config: Any, asked: int | None) -> None:
    original(config, asked)
    config.context_len = config.hf_config.context_len = configs.settle_rope(
        config.hf_text_config, config.context_len, asked is not None, "--context-length"
    )


def _settled_already(*_: Any) -> None:
    """SGLang would refuse the device. The platform has chosen the settings."""


def _settle_quantization(_: _Original, config: Any) -> None:
    """SGLang's own classes for it would ask for a GPU's kernels and dtypes."""
    checkpoints.settle_method(config.hf_config, config.quantization and config.quantization.lower())
    config.quantization = None


def _build_model(original: _Original, model_config: Any, *args: Any, **options: Any) -> Any:
    from sglang.srt.runtime_context import get_parallel

    # transformers has dropped this field of BERT's, which SGLang still reads.
    vars(model_config.hf_config).setdefault("position_embedding_type", "absolute")
    model = original(model_config, *args, **options)
    kind = type(model).__name__
    engines.refuse(
        {f"experts that SGLang leaves to transformers ({kind})": "TransformersMoE" in kind}
    )
    # Some classifiers get a random bias that their checkpoints lack.
    if (bias := getattr(getattr(model, "score", None), "bias", None)) is not None:
        bias.data.zero_()
    method = checkpoints.method_of(model_config.hf_config)
    weights.take_over_loading(model, method, get_parallel().tp_size)
    return model


def _manage_adapters(_: _Original, runner: Any) -> None:
    from .adapters import Manager

    runner.lora_manager = Manager(runner)


def _no_draft_worker(_: _Original, scheduler: Any) -> None:
    """Our worker makes its own drafts."""
    scheduler.draft_worker = scheduler.external_corpus_manager = None


def _assign_slots(_: _Original, rows: Tensor, table: Tensor, *spans: Any) -> None:
    """In place of a Triton kernel."""
    starts, ends, slots, _count = spans
    parts = slots.split((ends - starts).tolist())
    for row, start, own in zip(rows.tolist(), starts.tolist(), parts, strict=True):
        table[row, start : start + len(own)] = own


def _meet_in_a_file(original: _Original, *args: Any, **options: Any) -> Any:
    """PyTorch's TCP store listens on every interface, whatever address it is given."""
    if os.environ.get(_STORE):
        return original(*args, **options)
    descriptor, path = tempfile.mkstemp(prefix="sglang-ranks-")
    os.close(descriptor)
    atexit.register(Path(path).unlink, missing_ok=True)
    # The ranks inherit it. This process's next engine needs a new file.
    os.environ[_STORE] = f"file://{path}"
    try:
        return original(*args, **options)
    finally:
        del os.environ[_STORE]


class _LoadsPlugins:
    def __reduce__(self) -> tuple[Any, ...]:
        return load_plugins, ()


def _hook_the_front_ends(original: _Original, ports: Any, settings: Any, info: Any) -> Any:
    """The processes of --tokenizer-worker-num load no plugins, but they do unpickle this."""
    return original(ports, settings, info | {"plugins": _LoadsPlugins()})


def _start_rank(original: _Original, **options: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    engines.become_rank(get_parallel().tp_rank, get_parallel().tp_size)
    original(**options)


# SGLang wraps these two in custom ops, inside which tracing could not see the collectives.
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
