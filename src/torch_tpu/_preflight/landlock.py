"""Linux's Landlock, by which a process gives up rights for itself and for its children."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
# By the version that brought them: to write, remove and make files; to move; to truncate.
_RIGHTS = (0x1FF2, 0x2000, 0x4000)


def write_only_under(folders: Iterable[str]) -> bool:
    """Holds for this thread and those that it starts. Returns whether the kernel could do it."""
    libc = ctypes.CDLL(None)

    def call(*arguments: int | bytes | None) -> int:
        return int(
            libc.syscall(*(ctypes.c_long(x) if isinstance(x, int) else x for x in arguments))
        )

    version = call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    rights = sum(_RIGHTS[: max(version, 0)])
    if not rights or (rules := call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)) < 0:
        return False
    for folder in folders:
        with contextlib.suppress(OSError):
            opened = os.open(folder, os.O_PATH)
            call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
            os.close(opened)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    restricted = call(_RESTRICT_SELF, rules, 0) == 0
    os.close(rules)
    return restricted
