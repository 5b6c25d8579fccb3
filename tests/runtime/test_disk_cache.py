"""The disk cache and the command line. Each run is a process of its own."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from _systole import cache
from tests.support import PROJECT
from torch_tpu import _C, _platform

PROGRAM = """
import torch
x = torch.arange(4.0).to("tpu")
assert x.mul_(x).add_(1).tolist() == [1, 2, 5, 10]
assert x.flip(0).tolist() == [10, 5, 2, 1]
print("{compiles} compiled, {disk_hits} loaded".format(**torch.tpu.metrics()))
"""
COLD, WARM = "2 compiled, 0 loaded\n", "0 compiled, 2 loaded\n"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def run(python, folder):
    return lambda program=PROGRAM, **variables: python(
        program, **({"TORCH_TPU_CACHE_DIR": str(folder)} | variables)
    )


def entries(folder):
    return sorted(folder.glob("*.program"))


@pytest.mark.slow
def test_a_second_run_of_the_demo_compiles_nothing(run, folder):
    sizes = ["--steps=30", "--context=16", "--width=16", "--layers=1", "--sample=20"]
    first, second = (run([PROJECT / "examples/mingpt/train.py", *sizes]) for _ in range(2))
    assert "\n0 compiles" not in first
    assert "\n0 compiles" in second
    assert first.split("\nloss ")[-1][:5] == second.split("\nloss ")[-1][:5]
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}


@pytest.mark.slow
def test_other_options_flags_or_plugins_load_nothing(run, tmp_path):
    assert run() == COLD
    assert run(TORCH_TPU_COMPILER_OPTIONS="xla_allow_excess_precision=true") == COLD
    assert run(XLA_FLAGS="--xla_cpu_max_isa=SSE4_2") == COLD
    plugin = shutil.copy(_platform.library_of("cpu"), tmp_path)
    assert run(TORCH_TPU_PLATFORM=plugin) == COLD
    os.utime(plugin, (1, 1))
    assert run(TORCH_TPU_PLATFORM=plugin) == COLD
    os.remove(plugin)
    assert run() == WARM


@pytest.mark.slow
def test_an_edited_file_of_flags_loads_nothing(run, tmp_path):
    flags = tmp_path / "flags.txt"
    for isa in ("AVX", "SSE4_2"):
        flags.write_text(f"--xla_cpu_max_isa={isa}")
        assert run(XLA_FLAGS=str(flags)) == COLD


def test_damaged_entries_cost_a_compile_and_one_warning(run, folder):
    def flipped(data):
        return data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]

    run()
    damages = [
        (lambda data: data[: len(data) // 2], flipped),
        (lambda data: data.replace(b"program 1", b"program 2", 1), lambda data: b""),
    ]
    for pair in damages:
        for path, damage in zip(entries(folder), pair, strict=True):
            path.write_bytes(damage(path.read_bytes()))
        warning, result = run().splitlines(keepends=True)
        assert "damaged" in warning
        assert result == COLD
    first, second = entries(folder)
    shutil.copy(first, second)
    (folder / "systole-0123456789abcdef-killed.partial").write_bytes(b"half")
    assert run() == "1 compiled, 1 loaded\n"


@pytest.mark.parametrize("fault", ["shared", "a file", "cannot be made", "full"])
def test_a_bad_folder_costs_one_warning(run, folder, fault):
    program, variables = PROGRAM, {}
    if fault == "shared":
        run()
        folder.chmod(0o777)
    elif fault == "a file":
        folder.touch()
    elif fault == "cannot be made":
        variables = {"TORCH_TPU_CACHE_DIR": "/proc/no/such/folder"}
    else:
        program = (
            "import resource, torch; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))" + PROGRAM
        )
    warning, result = run(program, **variables).splitlines(keepends=True)
    assert "TORCH_TPU_CACHE_DIR" in warning
    assert result == COLD
    assert fault != "full" or [path.name for path in folder.iterdir()] == ["systole-claims"]


@pytest.mark.slow
def test_the_least_recently_used_are_evicted(run, folder):
    run()
    stale = folder / "systole-00000000000000aa.program"
    foreign = folder / "notes.program"
    for path in (stale, foreign):
        path.write_bytes(bytes(2**20))
    os.utime(foreign, (1, 1))
    run(PROGRAM + "x.sum().item()", TORCH_TPU_CACHE_SIZE="1M")
    assert not stale.exists()
    assert foreign.exists()
    assert run() == WARM


@pytest.mark.slow
def test_processes_share_one_compile(run, tmp_path):
    program = f"""
        import os, pathlib, time, torch
        x = torch.ones(8).to("tpu")
        for _ in range(300):
            x = x.sin()
        meeting = pathlib.Path({str(tmp_path)!r})
        (meeting / f"{{os.getpid()}}.ready").touch()
        while len(list(meeting.glob("*.ready"))) < 3:
            time.sleep(0.001)
        x.cpu()
        print(torch.tpu.metrics()["compiles"])
        """
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(run, [program] * 3)) == ["0\n", "0\n", "1\n"]


def cli(*arguments, **variables):
    environment = os.environ | {"TORCH_TPU_PLATFORM": "cpu"} | variables
    command = [sys.executable, "-m", "_systole.cli", *arguments, "--json"]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    return child.returncode, json.loads(child.stdout)


def test_cache_shows_prunes_and_clears_only_our_files(folder):
    folder.mkdir(0o700)
    for number in range(3):
        (folder / f"systole-{number:016x}.program").write_bytes(bytes(1024))
        os.utime(folder / f"systole-{number:016x}.program", (9 - number, 9 - number))
    (folder / "systole-notes.program").write_text("mine")
    (folder / f"systole-{7:016x}.program").symlink_to(folder / "systole-notes.program")
    here = {"TORCH_TPU_CACHE_DIR": str(folder)}
    status, report = cli("cache", **here)
    assert (status, report["entries"], report["bytes"]) == (0, 3, 3072)
    assert cli("cache", "prune", "--to", "1K", **here)[1]["removed"] == 2
    assert (folder / f"systole-{0:016x}.program").exists()
    assert cli("cache", "clear", **here)[1]["entries"] == 0
    assert len(list(folder.iterdir())) == 2
    folder.chmod(0o777)
    assert cli("cache", **here)[0] == 1


def test_the_command_evicts_the_files_that_the_runtime_would(folder, tmp_path):
    def store(limit, *keys):
        for key in keys:
            _C.DiskCache(os.fsencode(folder), limit).store(key, bytes(1000))

    store(2**20, *(bytes([key]) for key in range(1, 9)))
    assert sorted(path for path, _ in cache.entries(folder)) == sorted(folder.iterdir())
    (folder / "systole-notes.program").write_bytes(bytes(9000))
    for number, path in enumerate(entries(folder)):
        os.utime(path, (number * 5 % 9, number * 5 % 9))
    copy = shutil.copytree(folder, tmp_path / "copy")
    store(4096, b"new")
    shutil.copy2(cache.entries(folder)[-1][0], copy)
    # The runtime leaves an eighth of its limit free.
    assert cache.prune(copy, 4096 * 7 // 8) == 6
    assert sorted(os.listdir(copy)) == sorted(os.listdir(folder))


@pytest.mark.parametrize("mode", [0o700, 0o755, 0o720, 0o702])
def test_the_command_distrusts_the_folders_that_the_runtime_does(folder, mode):
    folder.mkdir()
    folder.chmod(mode)
    _C.DiskCache(os.fsencode(folder), 2**20).store(b"key", b"program")
    assert bool(entries(folder)) == (cache.problem(folder) is None) == (mode in (0o700, 0o755))


def test_doctor_runs_an_op_and_names_what_is_wrong():
    status, report = cli("doctor", TORCH_TPU_SKIP_PATCHES="byteswap")
    states = [report["patches"][name] for name in ("printing", "byteswap", "peft_save")]
    assert [state.split()[0] for state in states] == ["applied", "left", "waits"]
    assert (status, report["test"], report["problems"]) == (0, "2 + 2 = 4", [])
    status, report = cli("doctor", TORCH_TPU_PLATFORM="gpu")
    assert status == 1
    assert "tpu, cpu, cuda" in report["problems"][0]
