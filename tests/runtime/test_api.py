"""`torch.tpu` and `torch.accelerator`."""

import re

import pytest
import torch

from tests.support import compiles, total


def test_the_accelerator_is_ours():
    assert torch.accelerator.current_accelerator() == torch.device("tpu")
    assert torch.accelerator.device_count() == torch.tpu.device_count() > 0
    assert torch.get_device_module() is torch.tpu
    assert torch.ones(1).tpu().is_tpu
    assert torch.nn.Linear(1, 1).tpu().weight.is_tpu
    with torch.device("tpu"):
        assert torch.zeros(1).is_tpu
    properties = torch.tpu.get_device_properties()
    assert properties.name == torch.tpu.get_device_name() != ""
    assert properties.total_memory == torch.tpu.mem_get_info()[1] > 0


def test_work_on_a_side_stream():
    side, x = torch.tpu.Stream(priority=-1), torch.ones(3, device="tpu")
    side.wait_stream(torch.tpu.current_stream())
    with torch.tpu.stream(side):
        assert torch.tpu.current_stream() == torch.accelerator.current_stream() == side
        y = x * 2
        x.record_stream(side)
        done = side.record_event()
    assert torch.tpu.current_stream() == torch.tpu.default_stream() != side
    torch.tpu.current_stream().wait_event(done)
    done.synchronize()
    assert isinstance(done, torch.tpu.Event)
    assert done.query()
    assert side.query()
    assert y.tolist() == [2, 2, 2]


def test_an_untimed_event_does_not_cut():
    x, before = torch.ones(3).to("tpu"), total("launches")
    for _ in range(3):
        x = x + x
        torch.tpu.Event().record()
    assert total("launches") - before == 1


def test_events_time_the_work_between_them():
    x = torch.eye(1024).to("tpu")
    marks = [torch.tpu.Event(enable_timing=True) for _ in range(2)]
    marks[0].record()
    y = x @ x
    marks[1].record()
    marks[1].synchronize()
    assert marks[0].elapsed_time(marks[1]) > 0
    assert y[3, 3].item() == 1
    untimed = torch.tpu.current_stream().record_event()
    with pytest.raises((ValueError, RuntimeError), match="enable_timing"):
        untimed.elapsed_time(marks[0])


def test_pinned_memory_and_non_blocking_copies():
    pinned = torch.arange(4.0).pin_memory()
    assert pinned[1:].is_pinned()
    assert not torch.ones(1).is_pinned()
    back = (pinned.to("tpu", non_blocking=True) + 1).to("cpu", non_blocking=True)
    torch.accelerator.synchronize()
    assert back.tolist() == [1, 2, 3, 4]


def test_memory_statistics():
    torch.ones(1, device="tpu")
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    x = torch.zeros(1000, device="tpu")
    assert torch.accelerator.memory_allocated() - before == x.nbytes
    del x
    torch.tpu.empty_cache()
    assert torch.tpu.memory_stats()["allocated_bytes.all.current"] == before
    assert torch.tpu.max_memory_allocated() == before + 4000


def test_bytes_moved_are_counted():
    up, down = total("bytes_to_device"), total("bytes_from_device")
    torch.ones(100).to("tpu").double().cpu()
    assert (total("bytes_to_device") - up, total("bytes_from_device") - down) == (400, 800)


def test_googles_names_for_the_modes(python):
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_NEVER):
        assert torch.tpu.eager_mode == "strict"
    assert torch.tpu.eager_mode is torch.tpu.EagerMode.DEFER_AND_FUSE
    program = "import torch; print(torch.tpu.eager_mode)"
    assert python(program, TORCH_TPU_LAUNCH_BLOCKING="1") == "debug\n"


def test_matmul_precision(program_of):
    x = torch.ones(2, 2).to("tpu")
    assert "precision HIGHEST>" in program_of(lambda: x @ x)
    with torch.tpu.precision(torch.tpu.Precision.HIGH):
        assert "precision HIGH>" in program_of(lambda: x @ x)
    torch.set_float32_matmul_precision("medium")
    try:
        assert "precision DEFAULT>" in program_of(lambda: x @ x)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_compiler_options_apply_inside_their_block():
    x = torch.ones(2, 9).to("tpu")
    x.cos().cpu()
    with torch.tpu.compiler.custom_compiler_options({"xla_optimization_level": "O1"}):
        before = compiles()
        x.cos().cpu()
        assert compiles() == before + 1
    x.cos().cpu()
    assert compiles() == before + 1


@pytest.mark.parametrize("options", [{"xla_no_such_option": "1"}, {"xla_optimization_level": "9"}])
def test_a_bad_compiler_option_is_refused_at_once(options):
    refusal = pytest.raises(ValueError, match=next(iter(options)))
    with refusal, torch.tpu.compiler.custom_compiler_options(options):
        pass
    assert torch.ones(1, device="tpu").neg().item() == -1


def test_excess_precision_is_off_until_it_is_allowed(tmp_path):
    """XLA need not use the permission, so this reads its own record of what it was given."""
    x = torch.ones(4, dtype=torch.bfloat16).to("tpu")

    def xla_was_forbidden(folder):
        with torch.tpu.compiler.custom_compiler_options({"xla_dump_to": str(folder)}):
            assert (x * x + x).tolist() == [2] * 4
        records = {path.read_text() for path in folder.glob("*.debug_options")}
        assert records
        return all("xla_allow_excess_precision: false" in record for record in records)

    assert not torch.tpu.allow_excess_precision and xla_was_forbidden(tmp_path / "off")
    torch.tpu.allow_excess_precision = True
    try:
        assert torch.tpu.allow_excess_precision and not xla_was_forbidden(tmp_path / "on")
    finally:
        torch.tpu.allow_excess_precision = False


@pytest.mark.parametrize(
    ("rows", "options", "disabled"),
    [
        (256, {}, {"cse_barrier_expander", "cpu-parallel-task-assigner"}),
        (257, {}, {"cse_barrier_expander"}),
        (256, {"xla_disable_hlo_passes": "algsimp"}, {"algsimp"}),
    ],
)
def test_small_programs_keep_to_one_thread_unless_told_otherwise(tmp_path, rows, options, disabled):
    if torch.tpu.get_device_name() != "cpu":
        pytest.skip("these are the CPU plugin's passes")
    x = torch.ones(rows, 256).to("tpu")
    with torch.tpu.compiler.custom_compiler_options({"xla_dump_to": str(tmp_path), **options}):
        assert torch.equal((x + x).cpu(), torch.full((rows, 256), 2.0))
    record = max(tmp_path.glob("*.debug_options")).read_text()
    assert set(re.findall(r'xla_disable_hlo_passes: "(.*)"', record)) == disabled
