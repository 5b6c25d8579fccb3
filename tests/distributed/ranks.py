"""Starts ranks cheaply, by forking a process that has imported torch and opened no plugin.

They get torchrun's variables, and a Store that listens on loopback only.
"""

import atexit
import dataclasses
import datetime
import faulthandler
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from torch_tpu import _registration
from torch_tpu._distributed import groups

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [__name__, "pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
)
LIMIT_SECONDS = 300
# torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclasses.dataclass
class Outcome:
    status: int
    value: object
    output: str


def seconds(count):
    return datetime.timedelta(seconds=count)


def listening_store(listener):
    return dist.TCPStore(
        *listener.getsockname(),
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def launch(program, size, *arguments, wait_for=None, **variables):
    """Runs `program(*arguments)` on each rank. Those not in `wait_for` are killed at the end."""
    store = listening_store(socket.create_server(("127.0.0.1", 0)))
    common = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": store.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_TPU_PLATFORM": "cpu",
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(rank)) for rank in range(size)]
        processes = []
        for rank, path in enumerate(paths):
            environment = os.environ | common | {"RANK": rank, "LOCAL_RANK": rank} | variables
            processes.append(
                CONTEXT.Process(target=_main, args=(program, arguments, environment, path))
            )
            processes[-1].start()
        deadline = time.monotonic() + LIMIT_SECONDS
        try:
            for rank in range(size) if wait_for is None else wait_for:
                processes[rank].join(max(deadline - time.monotonic(), 0))
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [
            Outcome(
                process.exitcode,
                pickle.loads(path.read_bytes()) if path.exists() else None,
                path.with_suffix(".log").read_text(),
            )
            for process, path in zip(processes, paths, strict=True)
        ]


def results(program, size, *arguments, **variables):
    """What each rank returned. They must all succeed."""
    outcomes = launch(program, size, *arguments, **variables)
    report = "".join(f"--- rank {i}: {o.status}\n{o.output}" for i, o in enumerate(outcomes))
    assert all(outcome.status == 0 for outcome in outcomes), report
    return [outcome.value for outcome in outcomes]


def alone(program, *arguments, **variables):
    """Runs it in one new process that has no launch variables."""
    unset = dict.fromkeys(["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"])
    return results(program, 1, *arguments, **unset | variables)[0]


def _main(program, arguments, environment, path):
    log = os.open(path.with_suffix(".log"), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update({k: str(v) for k, v in environment.items() if v is not None})
    faulthandler.dump_traceback_later(LIMIT_SECONDS - 5, exit=True, file=log)
    torch.set_num_threads(1)
    _registration.configure_platform()
    # A child of multiprocessing ends more abruptly than a script does.
    try:
        path.write_bytes(pickle.dumps(program(*arguments)))
    except BaseException as error:
        sys.last_value = error
        raise
    finally:
        atexit._run_exitfuncs()


def on_threads(program, size, *arguments, **variables):
    """What `program(rank, store, *arguments)` returns for each rank of the XLA transport.

    Each rank is a thread with a chip of the simulated TPU, which runs collectives in no other way.
    """
    slice = {"TORCH_TPU_PLATFORM": f"simulated:v6e-{4 if size <= 4 else 8}"}
    return alone(_threads, program, size, arguments, **slice | variables)


def _threads(program, size, arguments):
    from torch.testing._internal.distributed.multi_threaded_pg import ThreadLocalWorld

    dist.distributed_c10d._world = ThreadLocalWorld()
    if not hasattr(ThreadLocalWorld, "comms"):
        # torch 2.11's own destroy_process_group reads it.
        ThreadLocalWorld.comms = []
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    groups._has_xla_collectives = lambda: True
    store, values = dist.HashStore(), [None] * size

    def run(rank):
        try:
            torch.tpu.set_device(rank)
            # Its entries for "tpu" would have another thread's index.
            torch._dynamo.config.fake_tensor_cache_enabled = False
            values[rank] = program(rank, store, *arguments)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)

    threads = [threading.Thread(target=run, args=(rank,)) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return values
