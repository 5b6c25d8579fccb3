"""torchrun, and libtpu's variables on simulated hosts."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode

from _systole import chips
from tests.distributed import ranks
from tests.support import PROJECT
from torch_tpu import _libtpu
from torch_tpu._distributed import slices


def texts(given):
    return {name: str(value) for name, value in given.items() if value is not None}


def variables(devices=("v6e",) * 4, **given):
    known = {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4, "LOCAL_RANK": 2, "GROUP_RANK": 0} | given
    return slices.for_rank(texts(known), devices, "here")


def hosts(count):
    return ",".join(f"h{i}" for i in range(count))


def test_the_variables_of_one_host():
    got = variables()
    assert got["TPU_VISIBLE_CHIPS"] == got["CLOUD_TPU_TASK_ID"] == "2"
    assert got["TPU_CHIPS_PER_PROCESS_BOUNDS"] == got["TPU_CHIPS_PER_HOST_BOUNDS"] == "1,1,1"
    assert got["TPU_PROCESS_BOUNDS"] == got["TPU_HOST_BOUNDS"] == "2,2,1"
    assert got["TPU_PROCESS_PORT"] == "8478"
    assert got["TPU_PROCESS_ADDRESSES"] == ",".join(f"here:{p}" for p in range(8476, 8480))
    assert got["TPU_SKIP_MDS_QUERY"] == "1"
    assert variables(**got) == got
    for name in ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"):
        some = variables(WORLD_SIZE=2, LOCAL_WORLD_SIZE=2, LOCAL_RANK=1, **{name: "2, 3"})
        assert (some["TPU_VISIBLE_CHIPS"], some["TPU_PROCESS_BOUNDS"]) == ("3", "1,2,1")


def test_a_preset_list_of_addresses_stays_only_if_it_has_one_for_each_rank():
    presets = {"CLOUD_TPU_TASK_ID": 0, "TPU_PROCESS_PORT": 8471, "TPU_PROCESS_BOUNDS": "1,1,1"}
    for addresses in ("local", "h0:8471"):
        assert variables(TPU_PROCESS_ADDRESSES=addresses, **presets) == variables()
    got = variables(TPU_PROCESS_ADDRESSES="a:1,a:2,a:3,a:4", **presets)
    assert (got["TPU_PROCESS_ADDRESSES"], got["TPU_PROCESS_PORT"]) == ("a:1,a:2,a:3,a:4", "3")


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
        ("tpu7x", 32, {}, "2,2,4,2", "tpu7x-32"),
        ("tpu7x", 32, {"TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1,1"}, "2,2,4,2", "tpu7x-32"),
    ],
)
def test_the_variables_of_a_slice(generation, world, given, bounds, name):
    here = 8 if generation == "tpu7x" else 4
    given |= {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": here, "TPU_WORKER_ID": 3}
    got = variables([generation] * here, TPU_WORKER_HOSTNAMES=hosts(world // here), **given)
    assert (got["TPU_PROCESS_BOUNDS"], got["TPU_ACCELERATOR_TYPE"]) == (bounds, name)
    addresses = got["TPU_PROCESS_ADDRESSES"].split(",")
    assert len(addresses) == world
    assert addresses[int(got["CLOUD_TPU_TASK_ID"])] == "h3:8478"


def test_each_of_several_slices_numbers_its_own_processes():
    job = {"WORLD_SIZE": 16, "MEGASCALE_NUM_SLICES": 2, "TPU_WORKER_HOSTNAMES": hosts(2)}
    got = variables(GROUP_RANK=3, MASTER_ADDR="first", **job)
    assert (got["TPU_PROCESS_BOUNDS"], got["CLOUD_TPU_TASK_ID"]) == ("2,4,1", "6")
    assert (got["MEGASCALE_SLICE_ID"], got["MEGASCALE_PORT"]) == ("1", "8083")
    assert got["MEGASCALE_COORDINATOR_ADDRESS"] == "first:8081"
    presets = {"MEGASCALE_SLICE_ID": 0, "MEGASCALE_COORDINATOR_ADDRESS": "head:9"}
    got = variables(GROUP_RANK=3, **job, **presets)
    assert {name: got[name] for name in presets} == texts(presets)


POD = {
    "TPU_WORKER_HOSTNAMES": hosts(4),
    "TPU_WORKER_ID": 2,
    "TPU_TOPOLOGY": "4x4",
    "TPU_HOST_BOUNDS": "2,2,1",
    "TPU_ACCELERATOR_TYPE": "v6e-16",
    "TPU_PROCESS_ADDRESSES": "h0:8471,h1:8471,h2:8471,h3:8471",
    "MEGASCALE_NUM_SLICES": 2,
}


def test_a_script_with_no_launcher_keeps_to_its_own_host():
    got = slices.for_lone_process(texts(POD), ["v6e"] * 4)
    assert got["TPU_PROCESS_BOUNDS"] == got["TPU_HOST_BOUNDS"] == "1,1,1"
    assert got["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "2,2,1"
    assert (got["TPU_WORKER_HOSTNAMES"], got["TPU_ACCELERATOR_TYPE"]) == ("localhost", "v6e-4")
    assert got["TPU_PROCESS_ADDRESSES"] == got["TPU_TOPOLOGY"] == got["MEGASCALE_NUM_SLICES"] == ""
    one = slices.for_lone_process({"TPU_VISIBLE_CHIPS": "3"}, ["v6e"] * 4)
    assert one["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1"


def test_a_job_on_one_host_of_a_pod_waits_for_no_other():
    assert {name: value for name, value in variables(**POD).items() if value} == {
        name: value for name, value in variables().items() if value
    }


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
        ({"TPU_ACCELERATOR_TYPE": "v5litepod-4"}, "this host's chips are v6e"),
        ({"TPU_VISIBLE_CHIPS": "0,1,2,7"}, "must list this host's devices, 0 to 3"),
        ({"WORLD_SIZE": 12, "MEGASCALE_NUM_SLICES": 2}, "3 hosts do not make that many"),
        ({"WORLD_SIZE": 8, "MEGASCALE_NUM_SLICES": 2}, "MEGASCALE_COORDINATOR_ADDRESS"),
        ({"WORLD_SIZE": 8, "MEGASCALE_NUM_SLICES": 2, "MEGASCALE_SLICE_ID": 2}, "only 2 slices"),
    ],
)
def test_a_launch_that_cannot_work_names_the_cause(given, message):
    with pytest.raises(ValueError, match=message):
        variables(**given)


def test_authentication_is_dropped_only_where_a_job_needs_it(monkeypatch):
    def flags(version, given="", joins_slice=True):
        monkeypatch.setattr(_libtpu, "version", lambda: version)
        return _libtpu.init_args({"LIBTPU_INIT_ARGS": given}, joins_slice).split()

    insecure, new = "--slicebuilder_use_insecure_grpc", (0, 0, 50)
    no_barrier = "--xla_tpu_use_enhanced_launch_barrier=false"
    assert flags((0, 0, 42)) == flags(new, joins_slice=False) == [no_barrier]
    assert flags(new, f"{insecure}=false") == [f"{insecure}=false", no_barrier]
    assert flags(new, "--undefok=own --xla_tpu_use_enhanced_launch_barrier=true") == [
        "--undefok=own",
        no_barrier,
        f"{insecure}=true",
        "--undefok=own,slicebuilder_use_insecure_grpc",
    ]


def test_a_container_counts_only_the_chips_that_it_was_given(tmp_path):
    (vfio := tmp_path / "vfio").mkdir()
    for number in range(4):
        (device := tmp_path / f"bus/{number}").mkdir(parents=True)
        (device / "vendor").write_text("0x1ae0\n")
        (device / "device").write_text("0x006f\n")
        (device / "iommu_group").symlink_to(f"../groups/1{number}")
    assert chips.tpus_on_bus(tmp_path / "bus", vfio) == ["v6e"] * 4
    (vfio / "12").symlink_to(os.devnull)
    (vfio / "13").touch()
    assert chips.tpus_on_bus(tmp_path / "bus", vfio) == ["v6e"]


def on_its_own_index():
    rank = int(os.environ["LOCAL_RANK"])
    torch.tpu.set_device(rank)
    with FakeTensorMode():
        assert torch.empty(1, device="tpu").device.index == rank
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


@pytest.mark.slow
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
