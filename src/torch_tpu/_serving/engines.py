"""What both plugins do around their engine: refusals, the ranks' set-up, and a report."""

import importlib.metadata
import os
from collections.abc import Mapping
from typing import Any

import torch

from .. import _C, _registration
from .batches import Integers
from .buckets import target

LOOPBACK = "127.0.0.1"


def require_version(distribution: str, supported: str) -> None:
    """A plugin uses its engine's internals, which change with each release."""
    installed = importlib.metadata.version(distribution)
    if installed.partition("+")[0] != supported:
        raise ImportError(
            f"Systole serves with {distribution} {supported}, but {installed} is installed. "
            f"Install {supported}, or set TORCH_TPU_PLATFORM=none to use another device."
        )


def refuse(features: Mapping[str, object], error: type[Exception] = NotImplementedError) -> None:
    """Raises for those of the named features that are in use."""
    if used := [name for name, in_use in features.items() if in_use]:
        raise error(
            f'Serving on "tpu" does not support {"; nor ".join(used)}. Do without it, or start '
            "the engine with TORCH_TPU_PLATFORM=none to use another device."
        )


def least_page_size(is_float8: bool) -> int:
    """The kernel copies whole pages, which have to be whole tiles."""
    return 32 if is_float8 and target().runs_mosaic else 16


def check_page_size(size: int, is_float8: bool, option: str) -> None:
    if target().runs_mosaic and size % (least := least_page_size(is_float8)):
        raise ValueError(f"On a TPU, {option} must be a multiple of {least}, but it is {size}.")


def check_tokens(
    tokens: Integers, vocabulary: int, what: str, error: type[Exception] = ValueError
) -> None:
    """On the device, a bad one would fail the whole batch."""
    for token in tokens:
        if not (isinstance(token, int) and 0 <= token < vocabulary):
            raise error(f"{what} has the token {token!r}, outside [0, {vocabulary}).")


def keep_to_loopback() -> None:
    """Without its variable, an engine dials out to learn the host's address, and listens there."""
    for variable in ("VLLM_HOST_IP", "SGLANG_HOST_IP"):
        os.environ[variable] = os.environ.get(variable) or LOOPBACK


def check_event_endpoint(given: bool) -> None:
    """Loopback cannot be made the default, since the engines would connect to it and not listen."""
    if not given:
        raise ValueError(
            'By default, KV events are published on every interface. Name an "endpoint" in '
            '--kv-events-config: "ipc:///path" for this host alone, or "tcp://*:5557" for all.'
        )


def become_rank(rank: int, ranks: int) -> None:
    """Gives this process its chip of the host, as torchrun's variables would."""
    # All ranks are on this host. Even a group of one listens, at the address of the host's name.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME") or "lo"
    keep_to_loopback()
    if ranks == 1:
        return
    if _C.is_open() or _C.in_forked_child():
        raise RuntimeError(
            "Tensor parallelism starts a process for each chip, which needs the tpu device to be "
            "unused so far. Start the engine before any tensor is put there."
        )
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks), WORLD_SIZE=str(ranks))
    _registration.configure_platform()


def device_report() -> dict[str, Any]:
    return _C.metrics() | {"memory_allocated": torch.accelerator.memory_allocated()}
