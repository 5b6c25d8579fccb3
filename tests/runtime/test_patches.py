"""How other libraries are patched, shown on a made-up one."""

import importlib
import sys

import pytest

from torch_tpu._patches import table
from torch_tpu._patches.patch import Patch

LIBRARY = """
def scale(x, factor=2, *, offset=0): return x * factor + offset
class Box:
    size = property(lambda self: 3)
    empty = staticmethod(lambda: 0)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Imports it when it is called."""
    (tmp_path / "made_up.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module("made_up")
    sys.modules.pop("made_up", None)


def one_more(*targets):
    wrappers = {f"made_up:{x}": lambda original, *args: original(*args) + 1 for x in targets}
    return Patch("one_more", "It counts from one", wrappers, checked_with="made_up 1.0")


def test_a_patch_waits_for_its_library(library):
    patch = one_more("scale(x, ..., offset)", "Box.size(self)", "Box.empty")
    patch.schedule()
    assert (patch.state, "made_up" in sys.modules) == ("waits for made_up", False)
    box = library().Box()
    assert (library().scale(5), box.size, box.empty(), patch.state) == (11, 4, 1, "applied")


@pytest.mark.parametrize(
    "changed", ["gone", "scale(factor, x, ...)", "scale(x, factor)", "scale(..., bias, ...)"]
)
def test_a_changed_target_is_loud_and_changes_nothing(library, changed):
    patch = one_more("Box.size(self)", changed)
    patch.schedule()
    with pytest.warns(UserWarning, match="made_up 1.0.*TORCH_TPU_SKIP_PATCHES=one_more"):
        assert (library().Box().size, library().scale(5)) == (3, 10)
    assert patch.state.startswith("failed")
    with pytest.raises(RuntimeError, match=changed.partition("(")[0]):
        patch.apply()


def test_a_patch_can_be_left_off(library, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_SKIP_PATCHES", "printing, one_more")
    patch = one_more("scale")
    patch.schedule()
    assert (library().scale(5), patch.state) == (10, "left off")
    with pytest.raises(ValueError, match="'one_more', which is no patch"):
        table.check_skipped_names()


@pytest.mark.slow
def test_every_patch_fits_the_installed_libraries(python):
    output = python(
        """
        import importlib, torch
        from torch_tpu._patches.table import PATCHES
        torch.tpu.init()
        # The engines' environments have torchvision, and their tests need its patch.
        PATCHES = [patch for patch in PATCHES if patch.name != "torchvision"]
        for patch in PATCHES:
            if patch.state.startswith("waits for"):
                importlib.import_module(patch.state.split()[-1])
        print(sorted({patch.state for patch in PATCHES}))
        """
    )
    assert output.splitlines()[-1] == "['applied', 'not asked for']"
