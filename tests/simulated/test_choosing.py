"""Choosing the simulated TPU, in new processes."""

import json

import pytest

from tools import simulator

SUM = "import torch; print(torch.ones(3).to('tpu').sum().item())"


@pytest.mark.parametrize(
    ("platform", "message"),
    [
        ("simulated:v9-1", "v6e-1 v6e-4 v6e-8"),
        ("simulated:", "v5e-1 v5e-4"),
        ("simulated:v6e-256", "at most 64"),
        (str(simulator.LIBRARY), "TORCH_TPU_PLATFORM=simulated."),
    ],
    ids=["unknown", "empty", "too large", "by path"],
)
def test_a_bad_choice_names_the_way_out(python, platform, message):
    assert message in python(SUM, status=1, TORCH_TPU_PLATFORM=platform)


def test_doctor_says_that_it_is_simulated(python):
    output = python(
        ["-m", "_systole.cli", "doctor", "--json"], TORCH_TPU_PLATFORM="simulated:v5e-4"
    )
    report = json.loads(output)
    assert report["platform"] == "tpu (simulated)"
    assert report["devices"] == ["TPU v5 lite (simulated)"] * 4
    assert report["patches"]["cpu_arena"].startswith("applied")


def test_programs_come_from_the_disk_cache_but_not_from_the_cpu_plugins(python, tmp_path):
    program = f"from tools import simulator; {SUM}; print(simulator.count('Client_Compile'))"
    for platform, compiles in (("cpu", "0"), ("simulated", "1"), ("simulated", "0")):
        output = python(program, TORCH_TPU_PLATFORM=platform, TORCH_TPU_CACHE_DIR=str(tmp_path))
        assert output.split() == ["3.0", compiles]


def test_a_copy_poses_as_an_unknown_plugin(python, tmp_path):
    program = """
        import torch
        from tools import simulator
        from torch_tpu import _C
        simulator.set_capacity(0)
        x = torch.ones(2, 2, dtype=torch.int64).to("tpu")
        print((x @ x).sum().item(), _C.runs_on().name, simulator.count("LoadedExecutable_Execute"))
    """
    plugin = simulator.copy_as_unknown_plugin(tmp_path)
    assert python(program, TORCH_TPU_PLATFORM=str(plugin)).endswith("8 cpu 1\n")


def test_ranks_meet_over_gloo(python, tmp_path):
    program = """
        import os, torch, torch.distributed as dist
        def run(rank):
            dist.init_process_group("tpu_dist", os.environ["STORE"], rank=rank, world_size=2)
            dist.all_reduce(x := torch.tensor(rank + 1).to("tpu"))
            os.write(1, f"sum {x.item()};".encode())
            dist.destroy_process_group()
        torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
    """
    assert python(program, STORE=(tmp_path / "store").as_uri()).count("sum 3;") == 2
