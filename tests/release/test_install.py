"""The product as pip installs it, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from xla_plugins import xla_cpu_pjrt

from tests.support import PROJECT

# On one worker, the second build finds the first one's objects in ccache.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(autouse=True)
def compiling_like_make(tmp_path, monkeypatch):
    """With the flags and relative paths of `make build`, ccache has its objects for pip's build."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("CCACHE_BASEDIR", str(tmp_path))
    monkeypatch.setenv("SKBUILD_BUILD_DIR", "build")
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", "SYSTOLE_WERROR=ON")
    # pip's own copy of these headers is in a folder with a random name.
    monkeypatch.setenv("CXX", f"c++ -isystem {xla_cpu_pjrt.__path__[0]}/include")
    monkeypatch.setenv("CMAKE_BUILD_PARALLEL_LEVEL", str(len(os.sched_getaffinity(0))))


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_an_installed_copy_trains(tmp_path, monkeypatch, source):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python = tmp_path / "env/bin/python"
    # It borrows this environment's torch, but not its editable install of us.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    commit = run("git", "rev-parse", "HEAD", cwd=PROJECT).strip()
    target = f"git+{PROJECT.as_uri()}@{commit}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", target, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", target, cwd=tmp_path)

    assert "2 + 2 = 4" in run(tmp_path / "env/bin/torch-tpu", "doctor", cwd=tmp_path)
    where = run(python, "-c", "import torch_tpu; print(torch_tpu.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))
    shutil.copytree(PROJECT / "examples", tmp_path / "examples")
    script = "examples/mingpt/train.py"
    output = run(python, script, PROJECT / "README.md", "--steps=20", cwd=tmp_path)
    assert "0 CPU fallbacks" in output
    assert float(run(python, "examples/minimal.py", cwd=tmp_path).split("accuracy ")[1][:4]) > 0.9
