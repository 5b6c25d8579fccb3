"""What the Makefile installs and builds, and when. Its tools are stand-ins that log their calls."""

import os
import shutil
import subprocess

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.release.test_install_commands import EXTRAS
from tests.support import PROJECT

# It fails if its arguments hold the word "refused".
TOOL = """#!/bin/sh
echo "$(basename "$0") $*" >> calls
case "$*" in *refused*) exit 1;; *" -B build "*) mkdir -p build;; esac
"""


@pytest.fixture
def make(tmp_path):
    """Runs make in a folder that has been set up, and returns the calls of the tools."""
    for path in (PROJECT / "Makefile", PROJECT / "pyproject.toml", *PROJECT.glob("requirements-*")):
        shutil.copy(path, tmp_path)
    (tools := tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("python", "pip", "cmake", "ruff", "clang-format", "mypy", "pytest"):
        (tools / name).write_text(TOOL)
        (tools / name).chmod(0o755)

    def run(*arguments, status=0):
        # A file's time is too coarse to tell two quick runs apart.
        for path in tmp_path.rglob("*"):
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
        (tmp_path / "calls").write_text("")
        environment = {"PATH": os.environ["PATH"]}
        done = subprocess.run(["make", *arguments], cwd=tmp_path, env=environment)
        assert done.returncode == status
        return (tmp_path / "calls").read_text()

    run("setup")
    return run


def test_a_second_setup_only_builds(make):
    calls = make("setup")
    assert "cmake --build" in calls and "pip" not in calls and " -B " not in calls


def test_another_torch_is_installed_and_configured_for(make):
    for torch in ("torch==2.14.1", "torch==2.13.0"):
        calls = make("setup", f"TORCH={torch}")
        assert calls.index(torch) < calls.index(" -B build ") < calls.index("cmake --build")
        assert "pip" not in make("setup", f"TORCH={torch}")


def test_a_torch_that_failed_to_install_is_tried_again(make):
    for _ in range(2):
        assert "refused" in make("setup", "TORCH=refused", status=2)


def test_the_demo_installs_no_tools_for_development(make, tmp_path):
    for stamp in (tmp_path / ".venv").glob(".*"):
        stamp.unlink()
    calls = make("demo", "MAY_HAVE_TPU=")
    assert "cmake --build" in calls and "mingpt" in calls
    assert not any(name in calls for name in ("requirements-dev.txt", "pallas", "libtpu"))
    assert "libtpu" in make("demo", "MAY_HAVE_TPU=yes")


def test_on_a_tpu_the_ranks_get_the_chips(make):
    assert "--ranks-on=tpu" in make("test", "TORCH_TPU_PLATFORM=tpu", "HAS_DOCTEST=")
    assert "--ranks-on" not in make("test", "HAS_DOCTEST=")


def test_a_changed_lock_is_installed(make, tmp_path):
    (tmp_path / "requirements-dev.lock").write_text("numpy==2.0.0\n")
    assert "-c requirements-dev.lock -r requirements-dev.txt" in make("setup")


def test_the_benchmarks_packages_are_installed_once_and_only_for_it(make):
    calls = make("bench")
    assert "-c requirements-dev.lock -r requirements-bench.txt" in calls
    assert "--no-deps --target .venv/timm timm==" in calls
    assert "pip" not in make("bench")


def test_libtpu_is_tried_once_and_again_on_request(make):
    assert "refused" in make("setup", "LIBTPU=refused")
    assert "pip" not in make("setup", "LIBTPU=refused")
    assert "refused" in make("setup-libtpu", "LIBTPU=refused", status=2)


def test_build_installs_the_release_extension_over_the_debug_one(make):
    calls = make("debug")
    assert "-B build/debug -DCMAKE_BUILD_TYPE=Debug" in calls
    assert calls.endswith("--install build/debug --prefix src\n")
    assert make("build").endswith("--install build --prefix src\n")


def test_the_quick_linters_come_before_the_build(make):
    calls = make("lint")
    assert calls.index("ruff") < calls.index("clang-format") < calls.index("cmake --build")


def test_the_lock_has_every_requirement():
    def requirements(name):
        lines = (PROJECT / name).read_text().splitlines()
        return [Requirement(line) for line in lines if not line.startswith("#")]

    locked = {canonicalize_name(each.name): each for each in requirements("requirements-dev.lock")}
    listed = requirements("requirements-dev.txt") + requirements("requirements-bench.txt")
    for wanted in [*listed, *map(Requirement, EXTRAS["pallas"])]:
        (pin,) = locked[canonicalize_name(wanted.name)].specifier
        assert pin.operator == "==" and pin.version in wanted.specifier
