"""Which devices there are, and which one is current."""

import dataclasses
import enum

import torch

from _systole.chips import GENERATIONS

from .. import _C
from .._distributed import launch

Device = torch.device | str | int | None


def index_of(device: Device) -> int:
    if device is None:
        return current_device()
    if not isinstance(device, int):
        place = torch.device(device)
        if place.type != "tpu":
            raise ValueError(f"Expected a tpu device, but got: {device}")
        return index_of(place.index)
    _C.check_device_index(device)
    return device


def is_available() -> bool:
    return device_count() > 0


def device_count() -> int:
    return _C.device_count()


def is_initialized() -> bool:
    """As on CUDA, choosing a device counts and making a process group does not.

    Until then, `DeviceMesh` chooses the local rank's, and a fake tensor on "tpu" gets index 0.
    """
    return current_device() != 0 or (_C.is_open() and not launch.is_open_only_for_group())


def init() -> None:
    """Opens the plugin now, and not when the first tensor is made."""
    launch.note_use()
    _C.open()


def _lazy_init() -> None:
    """PyTorch calls this for questions that a CPU-only program asks too, so it opens nothing."""


def _is_in_bad_fork() -> bool:
    return _C.in_forked_child()


def current_device() -> int:
    return torch._C._accelerator_getDeviceIndex()


def set_device(device: Device) -> None:
    """A negative index does nothing, as in `torch.cuda`."""
    if not (isinstance(device, int) and device < 0):
        torch._C._accelerator_setDeviceIndex(index_of(device))


class device:
    """Makes a device the current one inside a `with` block."""

    def __init__(self, device: Device) -> None:
        self.idx = device if isinstance(device, int) and device < 0 else index_of(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = current_device() if self.idx >= 0 else -1
        set_device(self.idx)

    def __exit__(self, *_: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    """Makes a tensor's or a storage's device the current one, if it is a tpu."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "tpu" else -1)


def synchronize(device: Device = None) -> None:
    """Waits for all of a device's work, and raises a failure that nothing has read yet."""
    _C.synchronize(index_of(device))


class TpuVersion(enum.Enum):
    UNKNOWN = None
    V3 = "v3"
    V4 = "v4"
    V5E = "v5e"
    V5P = "v5p"
    V6E = "v6e"
    V7 = "tpu7x"


@dataclasses.dataclass(frozen=True)
class _DeviceProperties:
    """From `version` on, these are the generation's published figures, and None off a TPU."""

    name: str
    total_memory: int
    hbm_bytes_per_device: int
    multi_processor_count: int = 1
    # Those that Systole can use.
    sparse_cores_per_device: int = 0
    sparse_core_simd_width: int = 0
    version: TpuVersion = TpuVersion.UNKNOWN
    devices_per_chip: int | None = None
    hbm_bytes_per_chip: int | None = None
    bf16_flops_per_device: int | None = None
    bf16_flops_per_chip: int | None = None


def get_device_name(device: Device = None) -> str:
    return _C.device_kind(index_of(device))


def get_device_properties(device: Device = None) -> _DeviceProperties:
    _, total = torch.accelerator.get_memory_info(index_of(device))
    name = get_device_name(device)
    for generation, facts in GENERATIONS.items():
        if name.removesuffix(" (simulated)") == facts.kind:
            count, flops = facts.devices_per_chip, int(facts.bf16_flops_per_second)
            return _DeviceProperties(
                name,
                total,
                facts.hbm_bytes,
                version=TpuVersion(generation),
                devices_per_chip=count,
                hbm_bytes_per_chip=count * facts.hbm_bytes,
                bf16_flops_per_device=flops or None,
                bf16_flops_per_chip=count * flops or None,
            )
    return _DeviceProperties(name, total, total)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]
