"""Gives each rank its device, and sets libtpu's variables just before it is loaded.

They are set no sooner because torchrun imports torch too, and its ranks would inherit them.
"""

import contextlib
import dataclasses
import os
import socket
from collections.abc import Sequence
from typing import Any

from .. import _C, _libtpu
from . import slices

_MOST_RANKS_A_HOST = 64


@dataclasses.dataclass
class _Host:
    # The generations of its TPU devices. Empty for any other plugin.
    devices: Sequence[str] = ()
    # Variables that the launcher left unset, and the process group has told us.
    learned: dict[str, str] = dataclasses.field(default_factory=dict)
    # Its number among a job's slices, once the plugin has been told.
    slice: int = 0
    has_started: bool = False
    is_open_only_for_group: bool = False


_host = _Host()


def ranks_on_host() -> int:
    return slices.number(os.environ, "LOCAL_WORLD_SIZE", 1)


def local_rank() -> int:
    return slices.number(os.environ, "LOCAL_RANK")


def is_launched() -> bool:
    return ranks_on_host() > 1 or slices.number(_known(), "WORLD_SIZE", 1) > 1


def generation() -> str | None:
    """Of this host's TPUs, if it has any."""
    return _host.devices[0] if _host.devices else None


def slice_number() -> int:
    return _host.slice


def configure(platform: _C.Platform, devices: Sequence[str]) -> None:
    """Gives a rank its one device, under each index that `set_device(local_rank)` may name."""
    ranks_here = ranks_on_host()
    if ranks_here > 1:
        platform.device_count, platform.one_chip = min(ranks_here, _MOST_RANKS_A_HOST), True
    _host.devices = devices
    if devices:
        platform.before_open = _before_open


def begin(rank: int, world_size: int) -> None:
    """Raises if the job cannot start, before it waits for any rank.

    A rank that has used the device already is waiting inside libtpu, so this one goes there too.
    """
    if not _is_to_join(rank, world_size):
        return
    try:
        with contextlib.suppress(slices.HostsUnknown):
            _variables()
            _C.start_opening()
    except ValueError as error:
        raise RuntimeError(str(error)) from None


def open_with(group: _C.GroupSetup) -> None:
    _host.is_open_only_for_group |= not _C.is_open()
    group.open_together()


def note_use() -> None:
    _host.is_open_only_for_group = False


def is_open_only_for_group() -> bool:
    if _host.is_open_only_for_group and any(map(_C.metrics().get, ["ops", "bytes_to_device"])):
        note_use()
    return _host.is_open_only_for_group


def find_hosts(store: Any, rank: int, world_size: int) -> None:
    """The ranks tell each other their hosts' names, unless the platform has."""
    if not _is_to_join(rank, world_size):
        return
    place = slices.Place.of(_known())
    if place.hosts > 1 and not os.environ.get("TPU_WORKER_HOSTNAMES"):
        store.set(f"host/{place.slice}/{place.host}", socket.gethostname())
        names = store.multi_get([f"host/{place.slice}/{host}" for host in range(place.hosts)])
        _host.learned["TPU_WORKER_HOSTNAMES"] = b",".join(names).decode()


def _is_to_join(rank: int, world_size: int) -> bool:
    if not _host.devices or _host.has_started or world_size == 1:
        return False
    _host.learned["WORLD_SIZE"] = str(world_size)
    if ranks_on_host() == world_size and "LOCAL_RANK" not in os.environ:
        _host.learned["LOCAL_RANK"] = str(rank)
    return True


def _known() -> dict[str, str]:
    return {**os.environ, **_host.learned}


def _own_name() -> str:
    """A newer libtpu listens on its host's short name, and not on loopback."""
    if _libtpu.has_handshake():
        with contextlib.suppress(OSError):
            socket.getaddrinfo(name := socket.gethostname().partition(".")[0], None)
            return name
    return "localhost"


def _variables() -> dict[str, str]:
    _libtpu.check_version()
    known = _known()
    flags = {"LIBTPU_INIT_ARGS": _libtpu.init_args(known, joins_slice=is_launched())}
    if is_launched():
        return flags | slices.for_rank(known, _host.devices, _own_name())
    return flags | slices.for_lone_process(known, _host.devices)


def _before_open() -> tuple[str, str]:
    """Returns why the plugin cannot be opened, and else the processes that it will wait for."""
    if not _host.has_started:
        try:
            variables = _variables()
        except ValueError as error:
            return str(error).encode(errors="replace").decode(), ""
        _host.has_started = True
        _host.slice = int(variables["MEGASCALE_SLICE_ID"] or 0)
        for name, value in variables.items():
            os.environ[name] = value
            if not value:
                del os.environ[name]
    return "", os.environ.get("TPU_PROCESS_ADDRESSES", "").replace(",", ", ")
