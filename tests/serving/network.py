"""A network of a test's own, in which an engine can start with its defaults and reach nobody."""

import contextlib
import ctypes
import socket
import subprocess

ADDRESS = "10.9.0.1"
_NAMESPACES = {"net": 0x40000000, "uts": 0x04000000}
_SETUP = f"""
    link set lo up
    link add wire type veth peer name end
    address add {ADDRESS}/24 dev wire
    link set wire up
    link set end up
"""


@contextlib.contextmanager
def private_network():
    """Moves this thread and its children there, and yields whether the machine allows that.

    Beside loopback it has an interface that leads nowhere, and the host's name stands for that.
    """
    libc = ctypes.CDLL(None)
    with contextlib.ExitStack() as stack:
        homes = [stack.enter_context(open(f"/proc/thread-self/ns/{name}")) for name in _NAMESPACES]
        if libc.unshare(sum(_NAMESPACES.values())):
            yield False
            return
        try:
            socket.sethostname(ADDRESS)
            subprocess.run(["ip", "-batch", "-"], input=_SETUP.strip(), text=True, check=True)
            yield True
        finally:
            assert [libc.setns(home.fileno(), 0) for home in homes] == [0, 0]


def listening():
    """The addresses at which anything listens in this thread's network."""
    table = subprocess.check_output(["ss", "-Hltun"], text=True)
    return {line.split()[4].rpartition(":")[0] for line in table.splitlines()}
