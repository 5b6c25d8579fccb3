"""`torch-tpu selftest`, as a user runs it."""

import json
import re
import subprocess
import sys

import pytest

from _systole.selftest import privacy
from _systole.selftest.stages import STAGES
from tests.for_tpu import compiling_for_tpu
from tests.support import PROJECT
from torch_tpu._selftest import ops

# Python imports this at its start, in each stage's process too.
PLANTING = """
import sys

stage = sys.orig_argv[-3] if "torch_tpu._selftest" in sys.orig_argv else None
if plant := {plants!r}.get(stage):
    from tools import simulator

    kept = eval(plant)
"""
WRONG_VALUE = "simulator.corrupt_downloads()"
ABORT = "simulator.abort('Client_Compile')"
HANG = "(hold := simulator.held('launch'), hold.__enter__())"


@pytest.fixture
def selftest(tmp_path, monkeypatch):
    """Returns the exit status, the stages by name, and what the user saw."""
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{PROJECT}", prepend=":")
    for name in ("TORCH_TPU_COMPILER_OPTIONS", "TORCH_TPU_CPU_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def run(platform, *arguments, **plants):
        monkeypatch.setenv("TORCH_TPU_PLATFORM", platform)
        (tmp_path / "sitecustomize.py").write_text(PLANTING.format(plants=plants))
        command = [sys.executable, "-m", "_systole.cli", "selftest", "--json", *arguments]
        child = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1500)
        if not child.stdout:
            return child.returncode, {}, child.stderr
        assert child.stdout == (tmp_path / "torch-tpu-selftest.json").read_text()
        assert str(PROJECT) not in child.stdout and str(tmp_path) not in child.stdout
        report = json.loads(child.stdout)
        assert (report["version"], report["passed"]) == (1, child.returncode == 0)
        return child.returncode, {stage["name"]: stage for stage in report["stages"]}, child.stderr

    return run


def states(stages):
    return {name: stage["state"] for name, stage in stages.items()}


def test_a_wrong_value_and_an_abort_are_named(selftest):
    arguments = "--quick", "transfers", "cache_load", "collectives"
    status, stages, shown = selftest(
        "simulated", *arguments, transfers=WRONG_VALUE, cache_store=ABORT
    )
    assert status == 1
    assert states(stages) == {
        "plugin": "passed",
        "transfers": "failed",
        "cache_store": "crashed",
        "cache_load": "skipped",
        "collectives": "skipped",
    }
    assert "float32" in stages["transfers"]["detail"]
    assert stages["cache_store"]["detail"] == "signal 6 (Aborted) in store"
    assert "Went wrong: transfers, cache_store." in shown


@pytest.mark.slow
def test_a_hang_is_named_and_the_next_stage_runs(selftest):
    arguments = "--deadline", "40", "failures", "cache_store"
    status, stages, _ = selftest("simulated", *arguments, failures=HANG)
    assert status == 1
    assert states(stages) == {"plugin": "passed", "failures": "hung", "cache_store": "passed"}
    assert stages["failures"]["detail"] == "no end after 40 s, in bad_index_fused"
    assert "in _bad_index" in stages["failures"]["output"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "skipped"),
    [("cpu", ["collectives", "subgroups"]), ("simulated:v6e-4", ["speeds"])],
)
def test_it_passes_and_says_what_it_could_not_run(selftest, platform, skipped):
    status, stages, shown = selftest(platform)
    assert status == 0, shown
    assert states(stages) == dict.fromkeys(STAGES, "passed") | dict.fromkeys(skipped, "skipped")
    assert f"Could not run: {', '.join(skipped)}." in shown


@pytest.mark.slow
def test_nothing_follows_a_plugin_that_does_not_open(selftest):
    status, stages, shown = selftest("nonsense")
    assert status == 1 and "neither a platform nor a file" in shown
    assert states(stages) == dict.fromkeys(STAGES, "skipped") | {"plugin": "failed"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["transfer"], "There is no stage 'transfer'. There are plugin, transfers"),
        (["--deadline", "nan"], "--deadline takes a positive number"),
        (["--report", "no/such/folder.json"], "Cannot write the report"),
    ],
)
def test_bad_arguments_are_refused_at_once(selftest, arguments, message):
    status, _, shown = selftest("cpu", *arguments)
    assert status == 2 and message in shown


def test_the_report_holds_nothing_private(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "10.1.2.3")
    monkeypatch.setattr("socket.gethostname", lambda: "adas-box")
    text = 'adas-box: File "/home/Ada Lovelace/work/a.py", /mnt/ada/b.so: hf_0123456789, 3 GB/s'
    want = '<host>: File ".../a.py", .../b.so: <secret>, 3 GB/s'
    assert privacy.scrubbed({"output": [text, 1]}) == {"output": [want, 1]}
    assert privacy.settings()["TPU_WORKER_HOSTNAMES"] == "set"


@pytest.mark.slow
def test_the_forms_hold_each_op_that_one_device_can_run():
    rows = re.findall(r'ROW\(\w+, "([\w.]+)"', (PROJECT / "csrc/hlo/opcode.h").read_text())
    collectives = {"all_gather", "all_reduce", "all_to_all", "reduce_scatter"}
    # A pass rewrites the first, and the stage "kernels" has the second.
    others = {"systole.mask_bits", "func.call"}
    with compiling_for_tpu() as texts:
        for _, check in ops.forms(quick=False):
            check()
    printed = set(re.findall(r'= "(?:stablehlo\.)?([\w.]+)"\(', "".join(texts)))
    assert set(rows) - collectives - others - printed == set()
