"""The part of a preflight that runs the script, which needs no libtpu."""

import sys

from _systole.chips import Slice
from tests.preflight.support import script
from torch_tpu._preflight import command, tiles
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
        programs = [x for x in trace.programs.values() if x.calls[0].op != "change of padding"]
        first, *_, last = programs
        assert len(programs) == 3 and "padded" in last.why and "padded" not in first.why
        assert ("f32[256, 512]", 256 * 512 * 4) in [(row.type, row.bytes) for row in last.arrays]
        texts.append([program.text for program in programs])
    assert texts[0] == texts[1]


PRODUCTS = """
    import torch, torch.nn.functional as F
    a, b = torch.ones(2, 3000, 10).to("tpu"), torch.ones(2, 10, 500).to("tpu")
    for precision in torch.tpu.Precision:
        with torch.tpu.precision(precision):
            (a @ b).cpu()
    (a.bfloat16() @ b.bfloat16()).cpu()
    F.conv1d(a.mT, b.mT[0, :, :, None].repeat(1, 1, 3)).cpu()
    torch.searchsorted(torch.ones(5000).to("tpu"), a).cpu()
    (a @ b, a + 1)[1].cpu()
    torch._int_mm(a[0].to(torch.int8), b[0].to(torch.int8)).cpu()
    F.conv_transpose1d(a.mT.bfloat16(), b[0, :, :, None].repeat(1, 1, 4).bfloat16(), stride=4).cpu()
"""


def test_products_and_loops_are_noted(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    (scratch := tmp_path / "scratch").mkdir()
    chip = Slice.named("v6e-1"), [(0, [0, 0, 0])], "TPU v6 lite", 1 << 30
    job = Job(str(script(tmp_path, PRODUCTS)), [], *chip, True, None, scratch)
    programs = command._dry_run(job, sys.stdout).programs.values()
    calls = [program.calls for program in programs][:6]
    assert [tiles.mean_passes(own) for own in calls] == [1, 3, 6, 1, 6, 1]
    assert [any(call.has_loop for call in own) for own in calls] == [False] * 5 + [True]
    (dot,), (convolution,) = ([p for call in calls[i] for p in call.products] for i in (0, 4))
    assert dot[:5] == (True, 3000, 10, 500, 2 * 2 * 3000 * 10 * 500)
    assert convolution[:5] == (False, 2 * 2998, 30, 500, 2 * 2 * 2998 * 30 * 500)
    assert "[3000, 10] @ [10, 500]" in [row["shape"] for row in tiles.wasteful(calls[0], 256)]

    *works, loop, unused, int8, transposed = (each.work[:2] for each in programs)
    assert [flops for flops, _ in works] == [dot.flops] * 4 + [convolution.flops]
    assert [as_bf16 / flops for flops, as_bf16 in works] == [1, 3, 6, 1, 6]
    assert loop == unused == (0, 0)
    assert int8 == (dot.flops / 2, dot.flops / 4)
    assert transposed == (4 * dot.flops, 4 * dot.flops)
