"""Runs TorchTitan 0.3.0 with its files as they are. It takes the arguments of `torchtitan.train`.

torchrun --nproc-per-node 4 -m torch_tpu.integrations.torchtitan --module llama3 --config ...
"""

import datetime
import importlib
import sys
from typing import Any

import torch
import torch.distributed as dist

from .._patches import on_request

__all__: list[str] = []


def _set_timeout(timeout: datetime.timedelta, group: Any = None) -> None:
    (group or dist.distributed_c10d._get_default_group()).set_timeout(timeout)


def _adapt_to_torch_2_13() -> None:
    """TorchTitan needs 2.14 for `set_timeout`, and for the FSDP of its default backend."""
    vars(dist)["set_timeout"] = _set_timeout
    if not any("spmd-backend" in argument.replace("_", "-") for argument in sys.argv):
        sys.argv += ["--parallelism.spmd-backend", "partial_dtensor"]


def _main() -> None:
    if torch.__version__.startswith("2.13."):
        on_request.TORCHTITAN_OLD_TORCH.apply(_adapt_to_torch_2_13)
    try:
        train = importlib.import_module("torchtitan.train")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Run `pip install torchtitan==0.3.0 triton`.")
    train.main()


if __name__ == "__main__":
    _main()
