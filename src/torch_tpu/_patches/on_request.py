"""Patches that only one program or feature needs. It applies them, and a failure raises there."""

from __future__ import annotations

from .patch import TORCH, Patch, When

PATCHES: list[Patch] = []


def _declare(name: str, checked_with: str, reason: str, *needs: str) -> Patch:
    PATCHES.append(Patch(name, When.ON_REQUEST, checked_with, reason, needs=needs))
    return PATCHES[-1]


JAX_WITHOUT_TPU = _declare(
    "jax_without_tpu",
    "jax 0.10.2",
    "Once Systole uses JAX, JAX does not ask the cloud's metadata server about an absent TPU",
    "jax._src.xla_bridge:register_backend_factory(name, factory, ..., fail_quietly, ...)",
)
PALLAS_WIDTHS = _declare(
    "pallas_widths",
    "jax 0.10.2",
    "A Pallas kernel in a `jax_op` with int64 inputs is traced in 32 bits, as Mosaic needs",
    "jax._src.pallas.pallas_call:_pallas_call(kernel, out_shape, ..., grid_spec, ...)",
)
LIGHTNING_MEMORY = _declare(
    "lightning_memory",
    "lightning 2.6.6",
    "With `TPUAccelerator`, the batch size finder knows our out-of-memory error",
    "lightning.pytorch.utilities.memory:is_cuda_out_of_memory(exception)",
)
TORCHTITAN_ATTENTION = _declare(
    "torchtitan_attention",
    "torchtitan 0.3.0",
    "TorchTitan gets masked attention for FlexAttention, which only Inductor can compile",
    "torchtitan.models.common.attention:FlexAttention.compiled_flex_attn",
)
TORCHTITAN_OLD_TORCH = _declare(
    "torchtitan_old_torch",
    "torchtitan 0.3.0",
    "On torch 2.13, TorchTitan gets `dist.set_timeout`, and a backend whose FSDP works there",
    "torch.distributed:ProcessGroup.set_timeout",
)
SGLANG_HOOKS = _declare(
    "sglang_hooks",
    "sglang 0.5.21",
    "SGLang gets our worker, collectives and checks of requests, through its registry of hooks",
)
SGLANG_TORCHVISION = _declare(
    "sglang_torchvision",
    "torchvision 0.28",
    "SGLang can import a torchvision that was built for CUDA, beside a torch that was not",
)
PREFLIGHT_GUARDS = _declare(
    "preflight_guards",
    TORCH,
    "Under preflight, a script whose values are placeholders changes no file and uploads nothing",
)
PREFLIGHT_SHAPES = _declare(
    "preflight_shapes",
    TORCH,
    "Under `--shapes-only`, weights that are loaded or copied take no memory",
    "torch:load(f, ..., mmap, ...)",
    "torch:TypedStorage._deepcopy(self, memo)",
)
PREFLIGHT_RENDEZVOUS = _declare(
    "preflight_rendezvous",
    TORCH,
    "Under preflight, `init_process_group` waits for none of the ranks that do not exist",
    "torch.distributed.rendezvous:_rendezvous_handlers",
)
