"""tools/check_layers.py, on made-up projects."""

import pytest

from tools import check_layers

SOUND = {
    "src/ours/__init__.py": "from . import low, high",
    "src/ours/low.py": "import os",
    "src/ours/high.py": "from . import low\nfrom .inner import part",
    "src/ours/inner/__init__.py": "",
    "src/ours/inner/part.py": "from ..low import os",
    "src/_systole/cli.py": "def main():\n    import torch",
    "csrc/hlo/ir.h": '#include <sys/stat.h>\n#include "base/error.h"',
    "csrc/aten/device/copy.cpp": '#include <ATen/ATen.h>\n#include "execute/launch.h"',
    "csrc/python/module.cpp": '#include <pybind11/stl.h>\n#include "preflight/dry_run.h"',
}


def problems(project, changes):
    for name, text in (SOUND | changes).items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    return check_layers.problems(project)


def test_a_project_in_layers_passes(tmp_path):
    assert problems(tmp_path, {}) == []


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("src/ours/low.py", "from . import high", "ours.low imports ours.high"),
        ("src/ours/low.py", "def f():\n    from .high import g", "ours.low imports ours.high"),
        ("src/ours/low.py", "importlib.import_module('ours')", "ours.low imports ours"),
        ("src/ours/inner/__init__.py", "import ours.high", "ours.inner imports ours.high"),
        ("src/_systole/cli.py", "from torch import nn", "_systole.cli has to load without torch"),
        ("csrc/hlo/ir.h", '#include "padding/padder.h"', "padding comes after hlo"),
        ("csrc/hlo/ir.h", '#include "base/../aten/x.h"', "a listed folder"),
        ("csrc/hlo/ir.h", '#include "graph/tape.h"', "a listed folder"),
        ("csrc/execute/launch.h", "#include <c10/core/Device.h>", "below aten"),
        ("csrc/preflight/dry_run.h", "#include <pybind11/stl.h>", "below aten"),
        ("csrc/aten/copy.cpp", '#include "preflight/dry_run.h"', "may know of preflight"),
        ("csrc/target/target.cpp", '#include "simulator/rules.h"', "only PJRT reaches"),
        ("csrc/graph/tape.h", "", "csrc/graph is not one of the layers"),
    ],
)
def test_each_breach_is_named(tmp_path, file, text, message):
    (problem,) = problems(tmp_path, {file: text})
    assert message in problem
