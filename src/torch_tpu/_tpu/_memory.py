"""Memory statistics.

What is allocated is the live tensors, computed yet or not, with their padding to a TPU's tiles.
What is reserved adds the programs' code and scratch, or is the plugin's own count if that is more.
"""

from typing import Any

import torch

from .. import _C
from .._lines import Line
from ._devices import Device, index_of

_MOST_LISTED = 8


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(index_of(device))


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated(index_of(device))


def memory_reserved(device: Device = None) -> int:
    return torch.accelerator.memory_reserved(index_of(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(index_of(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    return torch.accelerator.get_memory_info(index_of(device))


def _row(size: int, text: str) -> str:
    return f"{size / 2**20:>14,.1f} MiB  {text}"


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """What takes the device's memory, and unless `abbreviated`, which lines take the most."""
    index = index_of(device)
    now = _C.memory_report(index)
    rows = [
        f"Memory of tpu:{index}",
        _row(_C.memory_limit(index), "allowed"),
        _row(now.reserved, f"reserved, at most {max_memory_reserved(index) / 2**20:,.1f} MiB"),
        _row(now.tensors, f"tensors, at most {max_memory_allocated(index) / 2**20:,.1f} MiB"),
        _row(now.code, "code of programs"),
        _row(now.scratch, "scratch of the launches in flight"),
        _row(now.in_flight, "results of the launches in flight"),
        *([] if now.in_use is None else [_row(now.in_use, "in use, by the plugin's count")]),
    ]
    if abbreviated:
        return "\n".join(rows)
    tensors = [
        (size, f"{count} made at {Line(*line)}") for line, size, count in _C.tensor_origins(index)
    ]
    tensors = sorted(tensors, reverse=True)[:_MOST_LISTED]
    if (others := now.tensors - sum(size for size, _ in tensors)) > 0:
        tensors.append((others, "all others"))
    programs = [(f"program {n}, at {line}", sizes) for n, line, *sizes in _C.program_footprints()]
    tables = {
        "Tensors": tensors,
        "Scratch that a launch takes": sorted(((s[0], p) for p, s in programs), reverse=True),
        "Code": sorted(((s[1], p) for p, s in programs), reverse=True),
    }
    for title, entries in tables.items():
        if listed := [_row(*entry) for entry in entries[: _MOST_LISTED + 1] if entry[0]]:
            rows += [title, *listed]
    return "\n".join(rows)


def reset_peak_memory_stats(device: Device = None) -> None:
    if _C.is_open():
        torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def empty_cache() -> None:
    torch.accelerator.empty_cache()


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    _C.set_memory_limit(index_of(device), int(fraction * mem_get_info(device)[1]))
