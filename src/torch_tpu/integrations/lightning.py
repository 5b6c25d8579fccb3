"""`Trainer(accelerator=TPUAccelerator())`. Lightning's own "tpu" means torch_xla."""

import warnings
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from .. import _tpu

__all__ = ["TPUAccelerator"]


def _for_tpu(scaler: torch.amp.GradScaler, is_users: bool) -> torch.amp.GradScaler:
    if scaler.is_enabled() or scaler._device != "cuda":
        scaler._device = "tpu"
        return scaler
    # Without CUDA, a scaler for it switches itself off, and keeps none of its settings.
    if is_users:
        warnings.warn(
            "The precision plugin's scaler is for CUDA and is switched off, so a default one takes "
            'its place. To choose its settings, pass scaler=torch.amp.GradScaler("tpu", ...).',
            stacklevel=1,
        )
    return torch.amp.GradScaler("tpu")


class TPUAccelerator(Accelerator):
    """Runs a Trainer on one device: the current one, or that of `devices=[index]`."""

    def setup(self, trainer: Trainer) -> None:
        """For an accelerator that it does not know, Lightning picks the CPU and CUDA's autocast."""
        strategy, precision = trainer.strategy, trainer.precision_plugin
        if not isinstance(strategy, SingleDeviceStrategy):
            raise MisconfigurationException(
                f"TPUAccelerator runs on one device, and cannot use {type(strategy).__name__}. "
                "Leave `strategy` out."
            )
        if strategy.root_device.type != "tpu":
            (chosen,) = trainer._accelerator_connector._parallel_devices
            strategy._root_device = torch.device(chosen)
        self.setup_device(strategy.root_device)
        if isinstance(precision, MixedPrecision):
            precision.device = "tpu"
            if precision.scaler is not None:
                is_users = precision is trainer._accelerator_connector._precision_plugin_flag
                precision.scaler = _for_tpu(precision.scaler, is_users)

    def setup_device(self, device: torch.device) -> None:
        if device.type == "tpu" and device.index is not None:
            _tpu.set_device(device)

    def teardown(self) -> None:
        _tpu.synchronize()

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return dict(_tpu.memory_stats(device))

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        present = _tpu.device_count()
        if devices in (1, "1") or (devices in (-1, "-1") and present == 1):
            return [_tpu.current_device()]
        for index in range(present):
            if devices in ([index], (index,), f"{index},"):
                return [index]
        raise MisconfigurationException(
            f"TPUAccelerator runs on one of the {present} devices, and got devices={devices!r}. "
            "Pass devices=1, or an index in a list, such as devices=[0]."
        )

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("tpu", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return _tpu.is_available()

    @staticmethod
    def name() -> str:
        return "systole"
