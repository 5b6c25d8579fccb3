"""Keeps the tpu's random state in a Trainer's checkpoint. transformers lists devices by name."""

from pathlib import Path
from typing import Any

import torch

from .. import _tpu
from .patch import Patch, When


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


PATCHES = [
    Patch(
        "trainer_random_state",
        "`Trainer` saves and restores the device's random state",
        {
            "transformers.trainer:Trainer._save_rng_state(self, output_dir)": _save,
            "transformers.trainer:Trainer._load_rng_state(self, checkpoint)": _load,
        },
        when=When.FIRST_USE,
        checked_with="transformers 5.27",
    )
]
