"""Real processes open the simulated TPU, which checks libtpu's variables and waits for them all."""

import os
import re
import signal
import socket
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.distributed.ranks import launch, results, seconds
from tests.distributed.test_faults import SLACK, TIMEOUT, attempt
from tests.distributed.test_launch import TORCHRUN, in_namespace
from tools import simulator
from torch_tpu import _C, _platform, _registration

slow = pytest.mark.slow
FOUR_CHIPS = {"TORCH_TPU_PLATFORM": "simulated:v6e-4"}


def presets(platform, accelerator, chips):
    """As each platform has them on a slice of one host."""
    described = {
        "TPU_SKIP_MDS_QUERY": "true",
        "TPU_ACCELERATOR_TYPE": accelerator,
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1" if chips == 8 else "2,2,1",
    }
    return {
        "vm": {},
        "gke": described | {"TPU_PROCESS_ADDRESSES": "localhost:8471", "TPU_PROCESS_PORT": "8471"},
        "kaggle": described | {"TPU_PROCESS_ADDRESSES": "local", "CLOUD_TPU_TASK_ID": "0"},
    }[platform]


def opens():
    dist.init_process_group(timeout=seconds(100))
    assert _C.is_open() and not torch.tpu.is_initialized()
    # So a mesh still chooses the rank's own index.
    init_device_mesh("tpu", (dist.get_world_size(),))
    dist.all_reduce(x := torch.ones(2).to("tpu"))
    assert x.device.index == int(os.environ["LOCAL_RANK"]) and torch.tpu.is_initialized()
    return _C.chip()[0], x.tolist()


HOSTS = [
    ("v4-4", "v4-8", 4),
    ("v5e-8", "v5litepod-8", 8),
    ("v5p-4", "v5p-8", 4),
    ("v6e-4", "v6e-4", 4),
    ("tpu7x-4", "tpu7x-8", 8),
]


@pytest.mark.parametrize(
    ("target", "accelerator", "size", "platform"),
    [
        pytest.param(*host, name, marks=() if (host[0], name) == ("v6e-4", "kaggle") else slow)
        for host in HOSTS
        for name in ("vm", "gke", "kaggle")
    ],
)
def test_the_client_opens_with_the_group(target, accelerator, size, platform):
    given = presets(platform, accelerator, int(target[-1]))
    outcomes = results(opens, size, TORCH_TPU_PLATFORM=f"simulated:{target}", **given)
    assert outcomes == [(rank, [size] * 2) for rank in range(size)]


def on_one_of_two_hosts():
    host, local_rank = divmod(int(os.environ["RANK"]), 4)
    os.environ.update(LOCAL_WORLD_SIZE="4", LOCAL_RANK=str(local_rank), GROUP_RANK=str(host))
    socket.gethostname = lambda: f"h{host}"
    socket.getaddrinfo = lambda *_: []
    _registration.configure_platform()
    return opens()[0], os.environ["TPU_PROCESS_ADDRESSES"]


@slow
def test_hosts_find_each_other_through_the_store():
    addresses = ",".join(f"h{host}:{8476 + rank}" for host in range(2) for rank in range(4))
    outcomes = results(on_one_of_two_hosts, 8, TORCH_TPU_PLATFORM="simulated:v5p-8")
    assert outcomes == [(rank, addresses) for rank in range(8)]


def in_any_order():
    """Rank 0 uses the device before there is a group, and rank 1 only after a barrier."""
    early = torch.ones(2).to("tpu") if os.environ["RANK"] == "0" else None
    dist.init_process_group(timeout=seconds(100))
    dist.barrier()
    dist.all_reduce(x := torch.ones(2).to("tpu") if early is None else early)
    return x.tolist()


def test_ranks_may_first_use_the_device_at_different_times():
    assert results(in_any_order, 2, **FOUR_CHIPS) == [[2, 2]] * 2


def absent():
    sys.exit()


def late():
    time.sleep(100)


def killed():
    simulator.abort("Client_Create")
    # It joins the others before it comes to the plugin.
    _C.start_opening = lambda: None
    dist.init_process_group("tpu_dist", timeout=seconds(TIMEOUT))


def refused():
    simulator.fail("Client_Create")
    attempt(lambda: dist.init_process_group("tpu_dist", timeout=seconds(TIMEOUT)))


def with_a_fault(fault):
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.set(f"ready/{os.environ['RANK']}", "")
    store.wait([f"ready/{rank}" for rank in range(4)])
    if os.environ["RANK"] == "2":
        return fault()
    return attempt(lambda: dist.init_process_group("tpu_dist", timeout=seconds(TIMEOUT)))


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (absent, "Did not arrive: rank 2"),
        pytest.param(late, "Did not arrive: rank 2", marks=slow),
        (killed, "opening the TPU.*rank 2: no heartbeat"),
        pytest.param(refused, "rank 2: failed earlier .*injected", marks=slow),
    ],
)
def test_a_rank_that_does_not_start_is_named_by_all_the_others(fault, finding):
    outcomes = launch(with_a_fault, 4, fault, wait_for=(0, 1, 3), **FOUR_CHIPS)
    for survivor in (*outcomes[:2], outcomes[3]):
        assert survivor.status == 0, survivor.output
        message, waited = survivor.value
        assert re.search(finding, message, re.DOTALL), message
        assert waited < TIMEOUT + 2 * SLACK
        assert fault not in (absent, late) or "is waiting for rank 2" in survivor.output


def interrupted(where):
    """Rank 1 never gets into libtpu."""
    if os.environ["RANK"] == "1":
        with simulator.blocked("Client_Create"):
            dist.init_process_group(timeout=seconds(100)) if where == "opening" else late()
    # A background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        torch.ones(1, device="tpu") if where == "first use" else dist.init_process_group()
    # As if it had ended the script.
    sys.last_value = caught.value


@pytest.mark.parametrize(
    "where", ["opening", *(pytest.param(where, marks=slow) for where in ("joining", "first use"))]
)
def test_ctrl_c_ends_a_wait_at_the_start(where):
    outcome, _ = launch(interrupted, 2, where, wait_for=[0], **FOUR_CHIPS)
    assert outcome.status == 0, outcome.output


def alone_in_a_job_of(size, site=None):
    """The others never come, so any wait would be a timeout."""
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    if site:
        sys.path.insert(0, str(site))
        os.environ["TORCH_TPU_PLATFORM"] = "tpu"
        _platform.tpus_on_bus = lambda: ["v6e"] * 4
    _registration.configure_platform()
    return attempt(lambda: dist.init_process_group(timeout=seconds(100)))[0]


def test_a_job_that_cannot_start_says_why_before_it_waits(tmp_path):
    assert "do not fit the topology" in results(alone_in_a_job_of, 1, 3, **FOUR_CHIPS)[0]
    preset = {"TPU_ACCELERATOR_TYPE": "v4-8"}
    assert "chips are v6e" in results(alone_in_a_job_of, 1, 4, **FOUR_CHIPS, **preset)[0]
    for name in ("libtpu/__init__.py", "libtpu/libtpu.so", "libtpu-0.0.9.dist-info/METADATA"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("")
    (tmp_path / name).write_text("Name: libtpu\nVersion: 0.0.9\n")
    (message,) = results(alone_in_a_job_of, 1, 4, tmp_path, TPU_LIBRARY_PATH=None)
    assert "libtpu 0.0.9 is not supported" in message and "pip install" in message


def preempted():
    saved = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: saved.set())
    dist.init_process_group(timeout=seconds(100))
    x = torch.ones(2).to("tpu")
    os.kill(os.getpid(), signal.SIGTERM)
    dist.all_reduce(x)
    return saved.wait(10), x.tolist()


def test_a_scripts_own_handler_gets_sigterm():
    """The simulated TPU installs one that exits, as libtpu does."""
    assert results(preempted, 2, **FOUR_CHIPS) == [(True, [2, 2])] * 2


RESTARTED = """
import os, pathlib, signal, sys, time, torch, torch.distributed as dist
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
path, x = pathlib.Path(sys.argv[1]), None
if attempt == 0 and rank == 1:
    time.sleep(2)
    os.kill(os.getpid(), signal.SIGKILL)
def save(*_):
    if x is not None:
        torch.save(x, path)
    sys.exit(1)
signal.signal(signal.SIGTERM, save)
dist.init_process_group()
x = torch.load(path, "tpu") if path.exists() else torch.ones(2).to("tpu")
dist.all_reduce(x)
dist.barrier()
if attempt == 1:
    os._exit(1) if rank == 1 else time.sleep(100)
print(f"attempt {attempt}, rank {rank}: {x.tolist()}", flush=True)
"""


@slow
def test_torchrun_resumes_after_a_death_before_joining_and_after_a_preemption(tmp_path):
    (script := tmp_path / "job.py").write_text(RESTARTED)
    command = f"{TORCHRUN} --nproc-per-node 2 --max-restarts 2 {script} {tmp_path / 'saved'}"
    output = in_namespace(command, **FOUR_CHIPS, **presets("gke", "v6e-4", 4))
    assert all(f"attempt 2, rank {rank}: [4.0, 4.0]" in output for rank in range(2)), output
