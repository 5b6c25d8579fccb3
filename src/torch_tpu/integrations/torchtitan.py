"""Runs TorchTitan 0.3.0 with its files as they are. It takes the arguments of `torchtitan.train`.

torchrun --nproc-per-node 4 -m torch_tpu.integrations.torchtitan --module llama3 --config ...
"""

import datetime
import importlib
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from .._patches import on_request

__all__: list[str] = []


def _set_timeout(timeout: datetime.timedelta, group: Any = None) -> None:
    (group or dist.distributed_c10d._get_default_group()).set_timeout(timeout)


def _masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    score_mod: Any,
    block_mask: flex.BlockMask,
    scale: float | None,
    enable_gqa: bool,
    return_aux: flex.AuxRequest,
    **_kernel_options: Any,
) -> tuple[Tensor, flex.AuxOutput]:
    """In the place of FlexAttention, which only Inductor can compile."""
    if score_mod is not None or any(return_aux):
        raise NotImplementedError(
            "On the tpu, TorchTitan's attention takes a mask, but no score_mod and no log-sum-exp."
        )
    batch, heads, rows, columns = block_mask.shape
    mask = flex.create_mask(block_mask.mask_mod, batch, heads, rows, columns, query.device)
    output = F.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=enable_gqa
    )
    return output, flex.AuxOutput()


def _adapt_to_torch_2_13() -> None:
    """TorchTitan needs 2.14 for `set_timeout`, and for the FSDP of its default backend."""
    vars(dist)["set_timeout"] = _set_timeout
    if not any("spmd-backend" in argument.replace("_", "-") for argument in sys.argv):
        sys.argv += ["--parallelism.spmd-backend", "partial_dtensor"]


def _replace_flex_attention(attention: Any) -> None:
    attention._compiled_create_block_mask = flex.create_block_mask
    # Deterministic mode assigns `_compiled_flex_attn` anew, so its caller is what is replaced.
    attention.FlexAttention.compiled_flex_attn = staticmethod(_masked_attention)


def _main() -> None:
    if torch.__version__.startswith("2.13."):
        on_request.TORCHTITAN_OLD_TORCH.apply(_adapt_to_torch_2_13)
    try:
        attention: Any = importlib.import_module("torchtitan.models.common.attention")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Run `pip install torchtitan==0.3.0 triton`.")
    on_request.TORCHTITAN_ATTENTION.apply(lambda: _replace_flex_attention(attention))
    importlib.import_module("torchtitan.train").main()


if __name__ == "__main__":
    _main()
