"""What users stored with the last release still opens, and means the same."""

import json

import pytest
from torch.testing import assert_close

from _systole import cli
from examples.common import text
from tests.release import storing
from tests.release.storing import STORED

EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_a_random_state_gives_the_same_draws():
    got, want = storing.draws(), dict(EXPECTED["draws"])
    # Normal numbers come from a formula, whose last bits depend on the processor.
    assert got.pop("randn") == pytest.approx(want.pop("randn"), rel=1e-5)
    # Dropout's masks have changed, as the changelog says. It takes as much of the state as it did.
    del got["dropout"], want["dropout"]
    assert got == want


def test_an_examples_checkpoint_resumes_with_the_same_losses():
    assert list(EXPECTED["losses"]) == ["step 4", "step 5", "step 6", "step 7"]
    assert_close(storing.resumed_losses(), EXPECTED["losses"], rtol=0, atol=1e-5)


def test_a_bundle_fills_the_cache(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(STORED / "story.txt"))
    monkeypatch.setattr("torch_tpu._preflight.bundle.tpus_on_bus", list)
    monkeypatch.setattr("sys.argv", ["torch-tpu", "cache", "import", str(STORED / "job.bundle")])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    assert "imported: 1" in capsys.readouterr().out
    ((key, executable),), (entry,) = storing.BUNDLED.items(), tmp_path.glob("*.program")
    assert key in entry.read_bytes() and entry.read_bytes().endswith(executable)


def test_the_demos_own_text_keeps_the_characters_of_the_release():
    """A checkpoint of `make demo` resumes only with the same ones."""
    printable = "".join(map(chr, range(ord(" "), ord("~") + 1)))
    assert text.Characters(text.read_text(None)).alphabet == f"\n{printable}µö─│▶▼"
