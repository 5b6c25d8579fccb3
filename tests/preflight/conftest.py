import functools
import signal

import pytest

from _systole import cli
from tests.preflight.support import SETTINGS, Run, preflight


@pytest.fixture
def in_process(monkeypatch, capfd):
    """Runs a preflight in this process, which saves importing torch once more."""

    def run(*arguments, target="v5e-1", cwd=".", **variables):
        command = ["torch-tpu", "preflight", "--target", target, *arguments]
        with monkeypatch.context() as patch:
            patch.setattr("sys.argv", list(map(str, command)))
            patch.setattr(signal, "signal", lambda *_: None)
            patch.chdir(cwd)
            for name, value in (SETTINGS | {"TPU_LIBRARY_PATH": "absent.so"} | variables).items():
                patch.setenv(name, str(value))
            with pytest.raises(SystemExit) as stop:
                cli.main()
        return Run(stop.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def uncompiled(in_process):
    return functools.partial(in_process, "--no-compile")


@pytest.fixture(params=["no-compile", pytest.param("libtpu", marks=pytest.mark.libtpu)])
def either(request, uncompiled):
    """Runs a preflight that compiles nothing, and one with libtpu."""
    return uncompiled if request.param == "no-compile" else preflight
