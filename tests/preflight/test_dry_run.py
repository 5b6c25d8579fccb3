"""The part of a preflight that runs the script, which needs no libtpu."""

import sys

from tests.preflight.support import script
from torch_tpu._preflight import command
from torch_tpu._preflight.targets import Slice
from torch_tpu._preflight.trace import Job

GROWING = """
    import torch
    cache = torch.ones(2, 512).to("tpu")
    for _ in range(200):
        cache = torch.cat([cache, cache[-1:] + 1])
        total = cache.sum().item()
    print(cache.shape[0], total)
"""


def test_sizes_are_bounded_alike_with_and_without_values(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    path, texts = script(tmp_path, GROWING), []
    for shapes_only, total in ((False, 512 * (1 + 201 * 101)), (True, 1)):
        (scratch := tmp_path / str(shapes_only)).mkdir()
        chip = Slice.named("v6e-1"), [(0, [0, 0, 0])], "TPU v6 lite", 1 << 30
        trace = command._dry_run(Job(str(path), [], *chip, shapes_only, None, scratch), sys.stdout)
        assert trace.error is None and f"202 {total}.0" in capfd.readouterr().out
        first, *_, last = programs = list(trace.programs.values())
        assert len(programs) == 3 and "padded" in last.why and "padded" not in first.why
        assert ("f32[256, 512]", 256 * 512 * 4) in [(row.type, row.bytes) for row in last.arrays]
        texts.append([program.text for program in programs])
    assert texts[0] == texts[1]
