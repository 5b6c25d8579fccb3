"""Real jobs, written as their libraries' users write them, but for the device word.

At a scale of 1, each is about a minute of work for two CPU cores. It returns its losses or tokens.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable

Job = Callable[[str, float], list[float]]
_MODULES = {
    "sft": "fine_tuning",
    "dpo": "fine_tuning",
    "grpo": "fine_tuning",
    "whisper": "decoding",
    "beam_search": "decoding",
    "ppo": "reinforcement",
    "graphs": "geometric",
    "ode": "solver",
}
JOBS = tuple(_MODULES)
PRETRAINED = ("sft", "dpo", "grpo", "whisper", "beam_search")
# These draw random numbers on the device, which are not the CPU's.
SAMPLING = ("grpo", "ppo")


def load(name: str) -> Job:
    """Imports the job's libraries, and no other's."""
    job: Job = pkgutil.resolve_name(f"{__name__}.{_MODULES[name]}:{name}")
    return job


def scaled(count: int, scale: float, least: int = 2) -> int:
    return max(round(count * scale), least)
