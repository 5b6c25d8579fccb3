"""The product as pip installs it, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import PROJECT

pytestmark = pytest.mark.slow


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_an_installed_copy_trains_mingpt(tmp_path, monkeypatch, source):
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
