"""Makes files read-only in a mount namespace of this process's own, where Landlock is missing."""

import ctypes
import os
import re
from collections.abc import Iterable
from pathlib import Path

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
# A remount must repeat these. It keeps the flags for access times by itself.
_KEPT = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC


def _mount_points() -> list[Path]:
    fields = (line.split()[1] for line in Path("/proc/self/mounts").read_bytes().splitlines())
    # The kernel writes a space in a name as \\040.
    names = (re.sub(rb"\\([0-7]{3})", lambda x: bytes([int(x[1], 8)]), name) for name in fields)
    return [Path(os.fsdecode(name)) for name in names]


def write_only_under(folders: Iterable[str]) -> bool:
    """The process must have one thread. Returns whether the kernel has allowed it."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()

    def mount(path: Path, flags: int) -> bool:
        return bool(libc.mount(bytes(path), bytes(path), None, ctypes.c_ulong(flags), None) == 0)

    if libc.unshare(_NEW_MOUNTS) != 0:
        if libc.unshare(_NEW_MOUNTS | _NEW_USERS) != 0:
            return False
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # Otherwise what follows would reach the rest of the machine.
    if not mount(Path("/"), _RECURSIVE | _PRIVATE):
        return False
    free = [Path(folder).resolve() for folder in folders]
    for folder in free:
        mount(folder, _BIND | _RECURSIVE)
    for point in _mount_points():
        if any(map(point.is_relative_to, free)) or not os.path.exists(point):
            continue
        flags = os.statvfs(point).f_flag
        if not flags & os.ST_RDONLY and not mount(
            point, _REMOUNT | _BIND | _READ_ONLY | flags & _KEPT
        ):
            return False
    return True
