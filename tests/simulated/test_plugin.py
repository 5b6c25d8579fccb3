"""The simulator is as strict and as late as it says, and obeys its controls."""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

from tests.simulated import pjrt
from tests.simulated.pjrt import Refused, call, download, is_ready, start_download, wait
from tools import simulator
from torch_tpu import _C, _settings
from torch_tpu._preflight.tiles import fill

HBM, SHAPE, TILE_BYTES = 1 << 20, (8, 100), 8 * 128 * 4
RESOURCE_EXHAUSTED = 8
DOUBLE = """func.func @main(%in0: tensor<8x100xf32>DONATED) -> (tensor<8x100xf32>) {
  %v0 = stablehlo.add %in0, %in0 : tensor<8x100xf32>
  return %v0 : tensor<8x100xf32>
}"""


def filled(value, shape=SHAPE, dtype="float32"):
    return numpy.full(shape, value, dtype)


def holds(buffer, value):
    return (download(buffer, SHAPE) == value).all()


def counted(name):
    before = simulator.count(name)
    return lambda: simulator.count(name) - before


@pytest.fixture(scope="module")
def client():
    # The CPU plugin takes its flags from whoever opens it first.
    _C.open()
    return pjrt.Client(HBM)


@pytest.fixture(scope="module")
def double(client):
    return client.compile(DOUBLE.replace("DONATED", ""))


@pytest.fixture(scope="module")
def double_in_place(client):
    return client.compile(DOUBLE.replace("DONATED", " {tf.aliasing_output = 0 : i32}"))


def test_programs_are_lowered_for_a_tpu_and_run_on_the_simulator():
    assert _settings.current().lowered_for.name == _C.platform_name() == "tpu"
    assert _C.runs_on().name == "simulated"
    assert torch.tpu.get_device_name().endswith("(simulated)")


@pytest.mark.parametrize("wrong", [filled(1, SHAPE[::-1]), filled(1, dtype="int32")])
def test_an_argument_of_the_right_size_and_the_wrong_type_is_refused(client, double, wrong):
    with pytest.raises(Refused, match=r"argument 0 is .*, but the program takes f32\[8, ?100\]"):
        client.launch(double, client.upload(wrong))


def test_a_missing_argument_and_one_on_another_device_are_refused(client, double):
    with pytest.raises(Refused, match="takes 1 arguments, and got 0"):
        client.launch(double)
    x = client.upload(filled(1))
    moved = call("Buffer_CopyToDevice", buffer=x, dst_device=client.devices[1]).dst_buffer
    assert holds(moved, 1)
    with pytest.raises(Refused, match="on another device"):
        client.launch(double, moved)


def test_a_donated_buffer_is_gone_unless_it_was_kept(client, double_in_place):
    x = client.upload(filled(1))
    assert holds(client.launch(double_in_place, x, kept=[0])[0], 2) and holds(x, 1)
    assert holds(client.launch(double_in_place, x)[0], 2)
    for use in (lambda: client.launch(double_in_place, x), lambda: holds(x, 1)):
        with pytest.raises(Refused, match="donated"):
            use()


def test_a_donation_waits_for_a_read_whose_destination_is_garbage_until_then(
    client, double_in_place
):
    x, into = client.upload(filled(1)), filled(0)
    with simulator.held("download"):
        read = start_download(x, into)
        y, launch = client.launch(double_in_place, x)
        assert numpy.isnan(into).all() and not is_ready(read) and not is_ready(launch)
    wait(launch)
    assert is_ready(read) and (into == 1).all() and holds(y, 2)


def test_a_download_does_not_wait_behind_one_whose_launch_is_held(client, double):
    x, into = client.upload(filled(1)), filled(0)
    with simulator.held("launch"):
        y, _ = client.launch(double, x)
        first = start_download(y, into)
        assert holds(x, 1)
        assert not is_ready(first) and not is_ready(call("Buffer_ReadyEvent", buffer=y).event)
    wait(first)
    assert (into == 2).all()


def test_a_download_needs_a_host_layout(client):
    with pytest.raises(Refused, match="host layout"):
        call("Buffer_ToHostBuffer", src=client.upload(filled(1)), dst=filled(0), dst_size=3200)


@pytest.mark.parametrize("lent", [False, True])
def test_a_source_is_read_as_late_as_its_semantics_allow(client, lent):
    source = filled(1)
    with simulator.held("upload"):
        upload = client.start_upload(source, lent)
        assert is_ready(upload.done_with_host_buffer) != lent
        source[:] = 5
    wait(upload.done_with_host_buffer)
    assert holds(upload.buffer, 5 if lent else 1)


def test_thousands_of_arguments_must_be_tupled(client):
    parameters = ", ".join(f"%in{i}: tensor<f32>" for i in range(2001))
    text = f"func.func @main({parameters}) -> (tensor<f32>) {{\n return %in2000 : tensor<f32>\n}}"
    with pytest.raises(Refused, match="at most 2000 arguments"):
        client.compile(text)
    program = client.compile(text, pjrt.PORTABLE + pjrt.TUPLED)
    zero, one = (client.upload(filled(value, ())) for value in (0, 1))
    assert download(client.launch(program, *[zero] * 2000, one)[0], ()) == 1


@pytest.mark.parametrize(
    ("work", "message"), [(lambda x: x @ x, "64-bit integer dot"), (lambda x: x * 0.3, "IEEE")]
)
def test_the_cpus_lowerings_are_refused_where_a_tpu_lacks_them(work, message):
    x = torch.ones(2, 2, dtype=torch.float64 if message == "IEEE" else torch.int64).to("tpu")
    assert torch.equal(work(x).cpu(), work(x.cpu()))
    cpu = _C.Target.named("cpu")
    with _settings.within(lowered_for=cpu), pytest.raises(RuntimeError, match=message):
        work(x).cpu()


@pytest.mark.parametrize("shape", [(), (3,), (0, 5), (1, 1), (3, 129), (1000, 3), (5, 2, 130)])
def test_an_array_takes_whole_tiles(client, shape):
    before, array = client.memory().bytes_in_use, filled(1, shape)
    x = client.upload(array)
    tiled = round(array.nbytes / fill(list(shape))) if array.size else 0
    assert client.memory().bytes_in_use - before == tiled
    wait(call("Buffer_ReadyEvent", buffer=x).event)
    call("Buffer_Destroy", buffer=x)
    assert client.memory().bytes_in_use == before


def test_memory_is_charged_at_the_launch_and_freed_after_its_last_use(client):
    program = client.compile(text := DOUBLE.replace("DONATED", ""))
    before, x = client.memory().bytes_in_use, client.upload(filled(1))
    with simulator.held("launch"):
        y, launch = client.launch(program, x)
        call("Buffer_Destroy", buffer=x), call("Buffer_Destroy", buffer=y)
        call("LoadedExecutable_Destroy", executable=program)
        most = client.memory().bytes_in_use
        assert most == before + 2 * TILE_BYTES + len(text)
    wait(launch)
    memory = client.memory()
    assert (memory.bytes_in_use, memory.bytes_limit) == (before, HBM)
    assert memory.peak_bytes_in_use >= most


def test_a_launch_whose_scratch_does_not_fit_consumes_no_donor(client):
    program = client.compile(
        """func.func @main(%x: tensor<8x100xf32> {tf.aliasing_output = 0 : i32}) -> (tensor<8x100xf32>) {
          %0 = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0]
            : (tensor<8x100xf32>, tensor<8x100xf32>) -> tensor<100x100xf32>
          %1 = stablehlo.dot_general %x, %0, contracting_dims = [1] x [0]
            : (tensor<8x100xf32>, tensor<100x100xf32>) -> tensor<8x100xf32>
          return %1 : tensor<8x100xf32>
        }"""  # noqa: E501
    )
    x = client.upload(filled(1))
    simulator.set_capacity(client.memory().bytes_in_use + TILE_BYTES)
    with pytest.raises(Refused, match="scratch") as refusal:
        client.launch(program, x)
    assert refusal.value.code == RESOURCE_EXHAUSTED
    simulator.reset()
    assert holds(client.launch(program, x)[0], 800)


def test_a_stored_program_keeps_its_signature(client, double_in_place):
    executable = call(
        "LoadedExecutable_GetExecutable", loaded_executable=double_in_place
    ).executable
    stats = call("Executable_GetCompiledMemoryStats", executable=executable)
    assert stats.generated_code_size_in_bytes > 0 and stats.alias_size_in_bytes == TILE_BYTES
    stored = call("Executable_Serialize", executable=executable)

    def load(data):
        sized = {"serialized_executable": data, "serialized_executable_size": len(data)}
        return call("Executable_DeserializeAndLoad", client=client.raw, **sized).loaded_executable

    loaded = load(ctypes.string_at(stored.serialized_bytes, stored.serialized_bytes_size))
    assert holds(client.launch(loaded, client.upload(filled(1)))[0], 2)
    with pytest.raises(Refused, match="the program takes"):
        client.launch(loaded, client.upload(filled(1, dtype="int32")))
    with pytest.raises(Refused, match="no program"):
        load(b"something else\n")


def test_structs_are_overrun_only_on_request(client):
    assert client.memory().slack == 0
    simulator.overrun_structs(True)
    assert client.memory().slack != 0


@pytest.mark.parametrize("name", simulator.LATE_CALLS)
def test_a_late_failure_passes_to_what_depends_on_it(client, double, name):
    simulator.fail(name, late=True)
    y, _ = client.launch(double, client.upload(filled(1)))
    z = call("Buffer_CopyToDevice", buffer=y, dst_device=client.devices[1]).dst_buffer
    read = start_download(z, into := filled(0))
    with pytest.raises(Refused, match=f"injected into {name}"):
        wait(read)
    assert numpy.isnan(into).all()
    assert holds(client.launch(double, client.upload(filled(1)))[0], 2)


def test_the_chosen_calls_fail(client):
    failures, codes = counted("failures"), []
    simulator.fail("Device_MemoryStats", after=2, times=2, out_of_memory=True)
    for _ in range(5):
        try:
            codes.append(client.memory() and None)
        except Refused as refusal:
            codes.append(refusal.code)
    assert codes == [None, None, RESOURCE_EXHAUSTED, RESOURCE_EXHAUSTED, None]
    assert failures() == 2


def test_held_compiles_overlap(client):
    summed, elapsed = counted("compile_nanoseconds"), counted("compiling_nanoseconds")
    with ThreadPoolExecutor(2) as pool, simulator.held("compile"):
        compiles = [pool.submit(client.compile, DOUBLE.replace("DONATED", "")) for _ in range(2)]
        # The sum only gains on the elapsed time while both are under way.
        while summed() <= elapsed():
            assert not any(each.done() for each in compiles)
    assert all(each.result() for each in compiles)


def test_a_blocked_call_is_counted_and_does_not_return(client):
    before = simulator.count("Device_MemoryStats")
    with ThreadPoolExecutor(1) as pool, simulator.blocked("Device_MemoryStats"):
        asking = pool.submit(client.memory)
        simulator.wait_for("Device_MemoryStats", before + 1)
        assert not asking.done()
    assert asking.result().bytes_limit == HBM


def test_a_launch_is_busy_for_its_delay_unless_a_reset_ends_it(client, double):
    x, busy = client.upload(filled(1)), counted("busy_nanoseconds")
    simulator.delay("launch", 2**-9)
    wait([client.launch(double, x) for _ in range(4)][-1][1])
    assert busy() == 4 * 1_953_125
    simulator.delay("launch", 1e6)
    y, _ = client.launch(double, x)
    simulator.reset()
    assert holds(y, 2)


def test_downloads_share_a_round_trip_unless_one_waits_for_another(client, double):
    x, trips, into = client.upload(filled(1)), counted("round_trips"), [filled(0), filled(0)]
    assert holds(x, 1) and holds(x, 1) and trips() == 2
    with simulator.held("download"):
        reads = [start_download(x, each) for each in into]
    wait(reads[0]), wait(reads[1])
    assert trips() == 3
    with simulator.held("launch"):
        y, _ = client.launch(double, x)
        assert holds(x, 1)
        read = start_download(y, into[0])
    wait(read)
    assert trips() == 4


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: simulator.held("Client_Compile"),
        lambda: simulator.blocked("compile"),
        lambda: simulator.delay("launch", math.nan),
        lambda: simulator.fail("Event_Await", late=True),
        lambda: simulator.fail("Event_Await", times=-1),
        lambda: simulator.count("launches"),
        lambda: simulator.set_capacity(-1),
    ],
)
def test_a_bad_control_is_refused(mistake):
    with pytest.raises(ValueError):
        mistake()


def test_a_wait_that_is_never_met_ends(monkeypatch):
    monkeypatch.setattr(simulator, "DEADLINE_SECONDS", 0)
    with pytest.raises(TimeoutError, match="failures is"):
        simulator.wait_for("failures", 2**60)


def test_results_can_be_repeated(python):
    output = python(
        """
        import torch
        from tools import simulator
        x = torch.ones(512, 512).to("tpu")
        print(x.add_(1).cpu().max().item())
        simulator.repeat_results()
        print([x.add_(1).cpu().max().item() for _ in range(3)])
        """
    )
    assert output.splitlines()[-2:] == ["2.0", "[3.0, 3.0, 3.0]"]
