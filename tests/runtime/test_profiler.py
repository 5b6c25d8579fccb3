import itertools
import json
import threading

import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function, schedule

from tests.support import total
from torch_tpu import _C

BOTH = [ProfilerActivity.CPU, ProfilerActivity.TPU]


class Trace:
    def __init__(self, profiler, path):
        profiler.export_chrome_trace(str(path))
        self.events = json.loads(path.read_text())["traceEvents"]
        self.ops = {e["args"]["External id"]: e for e in self.of("cpu_op", "user_annotation")}

    def of(self, *categories):
        return sorted((e for e in self.events if e.get("cat") in categories), key=lambda e: e["ts"])

    def cause(self, event):
        return self.ops[event["args"]["External id"]]

    def name_of(self, kind, **place):
        named = (e for e in self.events if e["name"] == kind and place.items() <= e.items())
        return next(named)["args"]["name"]


@pytest.fixture
def traced(tmp_path):
    def run(work, activities=BOTH):
        torch.tpu.synchronize()
        with profile(activities=activities) as profiler:
            work()
        return Trace(profiler, tmp_path / "trace.json")

    return run


def test_the_track_has_every_launch_compile_and_transfer(traced):
    _C.clear_caches()
    names = ("launches", "compiles", "bytes_to_device", "bytes_from_device")
    before = [total(name) for name in names]
    with torch.tpu.set_eager_mode("strict"):
        trace = traced(lambda: torch.ones(64, 64).to("tpu").exp().tanh().cpu())

    launches, compiles = trace.of("kernel"), trace.of("privateuse1_driver")
    # They run side by side, so either may start first.
    compiles.sort(key=lambda event: event["args"]["program"])
    up, down = trace.of("gpu_memcpy")
    assert [len(launches), len(compiles), up["args"]["bytes"], down["args"]["bytes"]] == [
        total(name) - old for name, old in zip(names, before, strict=True)
    ]
    for events in (launches, compiles):
        assert [trace.cause(event)["name"] for event in events] == ["aten::exp", "aten::tanh"]
    assert [(e["name"], trace.cause(e)["name"]) for e in (up, down)] == [
        ("Memcpy HtoD", "aten::copy_"),
        ("Memcpy DtoH", "aten::copy_"),
    ]
    for event, row in [(launches[0], "Launches"), (compiles[0], "Compiles"), (up, "Transfers")]:
        assert trace.name_of("process_name", pid=event["pid"]) == "TPU 0"
        assert trace.name_of("thread_name", pid=event["pid"], tid=event["tid"]) == row

    # An arrow leads to each from inside its op.
    arrows = {(e["id"], e["ph"]): e for e in trace.of("ac2g")}
    for event in (*launches, *compiles, up, down):
        tail, head = (arrows[event["args"]["correlation"], end] for end in "sf")
        op = trace.cause(event)
        assert tail["tid"] == op["tid"] and op["ts"] <= tail["ts"] <= op["ts"] + op["dur"]
        assert all(head[key] == event[key] for key in ("pid", "tid", "ts"))


def test_a_fused_launch_names_its_ops_and_its_cut(traced):
    weight = torch.ones(4, 4).to("tpu").requires_grad_()

    def work():
        weight.sin().sum().backward()
        (weight.grad.neg() + 1).cpu()
        weight.grad.abs().cpu()
        weight.grad.neg_().abs_()

    backward, read, single, last = (trace := traced(work)).of("kernel")
    assert backward["args"]["cut by"] == "the end of backward"
    assert backward["args"]["ops"]["aten::cos"] == 1
    inside = [trace.ops[number] for number in backward["args"]["op ids"]]
    assert {"aten::sin", "aten::cos"} <= {op["name"] for op in inside}
    assert read["args"]["cut by"] == "a read by the host"
    causes = [trace.cause(launch)["name"] for launch in (backward, read, single, last)]
    assert causes == ["tpu: end of backward", "aten::copy_", "aten::abs", "tpu: synchronize"]


def test_an_annotation_sums_its_memory_and_time():
    with profile(activities=BOTH, profile_memory=True) as profiler, record_function("block"):
        kept = torch.ones(100, device="tpu") + torch.ones(100, device="tpu")
        torch.tpu.synchronize()
    (block,) = (row for row in profiler.key_averages() if row.key == "block")
    assert block.device_memory_usage == kept.nbytes
    assert block.device_time_total > 0


def test_queued_launches_follow_one_another_and_are_summed():
    x = torch.randn(256, 256).to("tpu")
    with torch.tpu.set_eager_mode("strict"), profile(activities=BOTH) as profiler:
        for _ in range(6):
            x.mm(x)
    launches = [e for e in profiler.events() if e.device_type == DeviceType.PrivateUse1]
    spans = [launch.time_range for launch in sorted(launches, key=lambda launch: launch.id)]
    assert len(spans) == 6
    assert all(a.start <= a.end <= b.start for a, b in itertools.pairwise(spans))
    (mm,) = (row for row in profiler.key_averages() if row.key == "aten::mm")
    assert 0 < mm.device_time_total == pytest.approx(sum(span.elapsed_us() for span in spans))
    assert "Self TPU time total" in profiler.key_averages().table()


def test_other_devices_and_threads(traced):
    if torch.tpu.device_count() < 2:
        pytest.skip("needs two devices")

    def work():
        thread = threading.Thread(target=lambda: torch.ones(3).to("tpu:0").to("tpu:1").neg().cpu())
        thread.start()
        thread.join()

    trace = traced(work)
    assert [(e["name"][:7], e["pid"]) for e in trace.of("kernel")] == [("program", 1)]
    assert [(e["name"][7:], e["pid"]) for e in trace.of("gpu_memcpy")] == [
        ("HtoD", 0),
        ("DtoD", 1),
        ("DtoH", 1),
    ]
    assert trace.name_of("process_name", pid=1) == "TPU 1"


def test_a_schedule_records_only_its_active_steps(tmp_path):
    counts = []
    with profile(
        schedule=schedule(wait=1, warmup=1, active=2, repeat=2),
        on_trace_ready=lambda p: counts.append(len(Trace(p, tmp_path / "t.json").of("kernel"))),
    ) as profiler:
        for _ in range(9):
            torch.ones(2, device="tpu").cpu()
            profiler.step()
    assert counts == [2, 2]


def test_each_kind_of_activity_alone(traced):
    def work():
        torch.ones(2, device="tpu").cpu()

    assert traced(work, [ProfilerActivity.CPU]).of("kernel", "gpu_memcpy") == []
    assert len(traced(work, [ProfilerActivity.TPU]).of("kernel", "gpu_memcpy")) == 2
