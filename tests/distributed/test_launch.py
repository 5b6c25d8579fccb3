"""torchrun, and libtpu's variables on simulated hosts."""

import os
import socket
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist

from tests.distributed import ranks
from tests.support import PROJECT
from torch_tpu import _C, _platform, _registration
from torch_tpu._distributed import launch


def variables(chips=("v6e",) * 4, **given):
    known = {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4, "LOCAL_RANK": 2, "GROUP_RANK": 0} | given
    return launch.libtpu_variables({k: str(v) for k, v in known.items() if v is not None}, chips)


def hosts(count):
    return ",".join(f"h{i}" for i in range(count))


def test_the_variables_of_one_host():
    got = variables()
    assert got["TPU_VISIBLE_CHIPS"] == got["CLOUD_TPU_TASK_ID"] == "2"
    assert got["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1"
    assert got["TPU_PROCESS_BOUNDS"] == "2,2,1"
    assert got["TPU_PROCESS_PORT"] == "8478"
    assert got["TPU_PROCESS_ADDRESSES"] == ",".join(f"localhost:{p}" for p in range(8476, 8480))
    assert got["TPU_SKIP_MDS_QUERY"] == "1"
    assert variables(**got) == got
    assert variables(TPU_PROCESS_PORT=9)["TPU_PROCESS_PORT"] == "9"
    some = variables(WORLD_SIZE=2, LOCAL_WORLD_SIZE=2, LOCAL_RANK=1, TPU_VISIBLE_CHIPS="2,3")
    assert (some["TPU_VISIBLE_CHIPS"], some["TPU_PROCESS_BOUNDS"]) == ("3", "2,1,1")


@pytest.mark.parametrize(
    ("generation", "world", "given", "bounds", "name"),
    [
        ("v5e", 16, {}, "4,4,1", "v5litepod-16"),
        ("v6e", 32, {}, "4,8,1", "v6e-32"),
        ("v6e", 256, {}, "16,16,1", "v6e-256"),
        ("v4", 16, {}, "2,2,4", "v4-32"),
        ("v5p", 256, {}, "4,8,8", "v5p-512"),
        ("v5p", 256, {"TPU_TOPOLOGY": "4x4x16"}, "4,4,16", "v5p-512"),
        ("v4", 16, {"TPU_HOST_BOUNDS": "2,2,1"}, "4,4,1", "v4-32"),
    ],
)
def test_the_variables_of_a_slice(generation, world, given, bounds, name):
    names = hosts(world // 4)
    got = variables(
        [generation] * 4, WORLD_SIZE=world, TPU_WORKER_ID=3, TPU_WORKER_HOSTNAMES=names, **given
    )
    assert (got["TPU_PROCESS_BOUNDS"], got["TPU_ACCELERATOR_TYPE"]) == (bounds, name)
    addresses = got["TPU_PROCESS_ADDRESSES"].split(",")
    assert len(addresses) == world
    assert addresses[int(got["CLOUD_TPU_TASK_ID"])] == "h3:8478"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 8}, "8 ranks but only 4 TPU chips"),
        ({"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3}, "do not fit the topology"),
        ({"WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 0}, "whole hosts"),
        ({"WORLD_SIZE": 12}, "12 ranks does not fit the topology 4x4x1"),
        ({"WORLD_SIZE": 8, "TORCH_TPU_TOPOLOGY": "4x4"}, "8 ranks does not fit the topology 4x4x1"),
        ({"WORLD_SIZE": 8, "TPU_WORKER_HOSTNAMES": hosts(4)}, "TPU_WORKER_HOSTNAMES lists 4"),
        ({"WORLD_SIZE": 8, "TPU_TOPOLOGY": "big"}, "takes a shape of chips"),
        ({"WORLD_SIZE": 8, "GROUP_RANK": 2}, "GROUP_RANK=2, but the world has only 2 hosts"),
        ({"WORLD_SIZE": 8}, "call init_process_group"),
        ({"WORLD_SIZE": 6}, "equal numbers of ranks"),
        ({"LOCAL_RANK": None}, "LOCAL_RANK is not set. Launch with torchrun"),
        ({"LOCAL_RANK": "-1"}, "LOCAL_RANK cannot be '-1'"),
    ],
)
def test_a_launch_that_cannot_work_names_the_cause(given, message):
    with pytest.raises(ValueError, match=message):
        variables(**given)


def on_a_simulated_host(ranks_here):
    """Goes as far as a TPU host would before it opens libtpu."""
    host, local_rank = divmod(int(os.environ["RANK"]), ranks_here)
    os.environ.update(TORCH_TPU_PLATFORM="tpu", TPU_LIBRARY_PATH="/nonexistent/libtpu.so")
    os.environ.update(LOCAL_WORLD_SIZE=str(ranks_here), LOCAL_RANK=str(local_rank))
    os.environ["GROUP_RANK"] = str(host)
    for name in _platform.OFFLINE_LIBTPU:
        os.environ.pop(name, None)
    _platform.tpus_on_bus = lambda: ["v5e"] * 2
    socket.gethostname = lambda: f"h{host}"
    _registration.configure_platform()
    torch.tpu.set_device(local_rank)
    dist.init_process_group(timeout=ranks.seconds(60))
    dist.barrier()
    assert not _C.is_open()
    with pytest.raises(RuntimeError) as caught:
        torch.ones(1, device="tpu")
    return str(caught.value), dict(os.environ)


def test_hosts_find_each_other_through_the_store():
    for rank, (error, got) in enumerate(ranks.results(on_a_simulated_host, 4, 2)):
        assert "/nonexistent/libtpu.so" in error
        assert got["TPU_PROCESS_ADDRESSES"] == "h0:8476,h0:8477,h1:8476,h1:8477"
        assert (got["CLOUD_TPU_TASK_ID"], got["TPU_VISIBLE_CHIPS"]) == (str(rank), str(rank % 2))


def test_more_ranks_than_chips_raise_when_the_device_is_used():
    for error, _ in ranks.results(on_a_simulated_host, 3, 3):
        assert "3 ranks but only 2 TPU chips" in error


def on_its_own_index():
    rank = int(os.environ["LOCAL_RANK"])
    torch.tpu.set_device(rank)
    for backend in (None, "cpu:gloo", "cpu:gloo,tpu:tpu_dist", "tpu", None):
        dist.init_process_group(backend, timeout=ranks.seconds(60))
        assert dist.group.WORLD.name() != "undefined"
        for device in dist.group.WORLD._device_types:
            dist.all_reduce(x := torch.ones(2, device=device.type))
            assert x.tolist() == [2, 2]
        dist.destroy_process_group()
    return torch.tpu.device_count(), str(x.to("tpu").device), x.to(f"tpu:{1 - rank}").tolist()


def test_set_device_and_each_way_to_name_the_backend():
    assert ranks.results(on_its_own_index, 2) == [(2, f"tpu:{r}", [2, 2]) for r in range(2)]


def in_namespace(script, **variables):
    """Runs shell commands in a network of their own, since torchrun listens on every address."""
    unshare = [
        "unshare",
        "--net",
        "--map-root-user",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    if subprocess.run([*unshare, "ip", "link"], capture_output=True).returncode:
        pytest.skip("this machine does not let a test make a network namespace")
    environment = os.environ | {"TORCH_TPU_PLATFORM": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*unshare, "sh", "-ec", "ip link set lo up\n" + textwrap.dedent(script)],
        env=environment | {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"} | variables,
        cwd=PROJECT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


TORCHRUN = '"$PYTHON" -m torch.distributed.run'
JOB = """
import os, sys, pathlib, torch
from tests.distributed import strategies, test_faults, test_strategies
torch.tpu.set_device(int(os.environ["LOCAL_RANK"]))
dies = "dies" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
fault = test_faults.kill_rank_one_at_step_two if dies else None
losses, weights = test_strategies.train_from_checkpoint(pathlib.Path(sys.argv[1]), 4, fault)
want_losses, want_weights = strategies.reference(steps=4)
test_strategies.assert_matches((losses, weights), (want_losses[-len(losses) :], want_weights), "")
print(f"rank {os.environ['RANK']} matched {len(losses)} steps", flush=True)
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.py").write_text(f"import sys; sys.path.insert(0, {str(PROJECT)!r})\n{JOB}")
    return f"{tmp_path / 'job.py'} {tmp_path}"


def test_two_hosts_train_together_under_torchrun(job):
    both = f"{TORCHRUN} --nnodes 2 --master-addr 10.0.0.1 --master-port 29500"
    output = in_namespace(f"""
        unshare --net sleep 900 & other=$!
        while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do :; done
        there="nsenter --net=/proc/$other/ns/net"
        ip link add wire type veth peer name wire netns $other
        ip address add 10.0.0.1/24 dev wire; ip link set wire up
        $there ip address add 10.0.0.2/24 dev wire; $there ip link set wire up
        $there ip link set lo up
        export GLOO_SOCKET_IFNAME=wire
        $there {both} --node-rank 1 {job} & second=$!
        {both} --node-rank 0 {job}
        wait $second
    """)
    assert "rank 0 matched 4 steps" in output and "rank 1 matched 4 steps" in output


@pytest.mark.slow
def test_torchrun_restarts_a_job_from_its_checkpoint(job):
    output = in_namespace(f"{TORCHRUN} --nproc-per-node 2 --max-restarts 1 {job} dies")
    assert "rank 0 matched 2 steps" in output and "rank 1 matched 2 steps" in output
