"""What the device has done, and why."""

from __future__ import annotations

from typing import Any

from .. import _C


def metrics() -> dict[str, Any]:
    """Totals for the process. `fallbacks` maps an op's name to how often it ran on the CPU."""
    return _C.metrics()


def explain() -> str:
    """Why each of the latest programs was compiled, and why graphs were cut."""
    lines = [
        f"program {record.number}: {record.node_count} ops, {record.seconds:.2f} s to compile\n"
        f"  compiled for: {record.reason}\n  cut by: {record.cut}\n  ops: {record.ops}"
        for record in _C.compile_log()
    ]
    lines += [f"{count} cuts by: {cut}" for cut, count in _C.cut_counts().items() if count]
    return "\n".join(lines) or "Nothing has run on the tpu device."
