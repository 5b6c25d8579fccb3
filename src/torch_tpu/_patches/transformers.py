"""Makes transformers, which lists devices by name, treat the tpu as it treats a GPU."""

import sys
from pathlib import Path
from typing import Any

import torch

from .. import _tpu
from .patch import Patch, When, wrap


def _file(trainer: Any, folder: str) -> Path:
    return Path(folder, f"tpu_rng_state_{trainer.args.process_index}.pth")


def _save(original: Any, trainer: Any, output_dir: str) -> None:
    original(trainer, output_dir)
    if trainer.args.device.type == "tpu":
        torch.save(_tpu.get_rng_state_all(), _file(trainer, output_dir))


def _load(original: Any, trainer: Any, checkpoint: str | None) -> None:
    original(trainer, checkpoint)
    if checkpoint is not None and (file := _file(trainer, checkpoint)).is_file():
        _tpu.set_rng_state_all(torch.load(file, weights_only=True)[: _tpu.device_count()])


def _bind_own_index(original: Any, device_type: str, local_rank: int) -> Any:
    """It expects every rank's chip at index 0, and would load the weights there."""
    if device_type == "tpu" and local_rank < _tpu.device_count():
        _tpu.set_device(local_rank)
    return original(device_type, local_rank)


def _adapt_sharded_loading() -> None:
    utils = sys.modules["transformers.distributed.utils"]
    # Versions without it use the local rank.
    if hasattr(utils, "_bind_local_device"):
        wrap(utils, "_bind_local_device", _bind_own_index)


PATCHES = [
    Patch(
        "transformers_local_rank",
        "A model that is sharded as it loads goes to the device of its local rank",
        function=_adapt_sharded_loading,
        after="transformers.distributed.utils",
        checked_with="transformers 5.27",
    ),
    Patch(
        "trainer_random_state",
        "`Trainer` saves and restores the device's random state",
        {
            "transformers.trainer:Trainer._save_rng_state(self, output_dir)": _save,
            "transformers.trainer:Trainer._load_rng_state(self, checkpoint)": _load,
        },
        when=When.FIRST_USE,
        checked_with="transformers 5.27",
    ),
]
