"""One rank goes wrong. Every other must fail in time, name it, and be able to exit."""

import os
import re
import signal
import socket
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.distributed import strategies
from tests.distributed.ranks import launch, listening_store, on_threads, results, seconds
from tests.distributed.test_strategies import assert_matches, train_from_checkpoint

TIMEOUT = 2
# For a busy machine to notice that the time is up.
SLACK = 1.5
# Large enough that the CPU plugin does not run it on the calling thread, which nothing could free.
ELEMENTS = 1 << 14


def attempt(action):
    """The error, and the seconds until it came."""
    start = time.monotonic()
    with pytest.raises(RuntimeError) as caught:
        action()
    return str(caught.value), time.monotonic() - start


def reduce_and_read(x):
    dist.all_reduce(x)
    return x.cpu()


def killed(_x):
    os.kill(os.getpid(), signal.SIGKILL)


def stopped(_x):
    os.kill(os.getpid(), signal.SIGSTOP)


def raises(_x):
    raise ValueError('a "bad"\nsample')


def idles(_x):
    time.sleep(TIMEOUT + SLACK)


def skips(x):
    attempt(lambda: (dist.broadcast(x, 0), x.cpu()))


def sends_another_shape(x):
    attempt(lambda: reduce_and_read(x[::2]))


def compiles(x):
    """One program that takes XLA many seconds."""
    for width in range(2, 600):
        x = x + x[:width].softmax(0).sort().values[0]
    x.cpu()


def traces(x):
    def slow(graph):
        time.sleep(TIMEOUT + SLACK)
        return graph

    from torch_tpu._compile import backend

    mock.patch.object(backend, "GraphRunner", slow).start()
    torch.compile(torch.sin, backend="tpu")(x)


FINDINGS = {
    killed: r"Did not arrive: rank 1\.\n  rank 1: no heartbeat, so killed",
    stopped: r"Did not arrive: rank 1\.\n  rank 1: no heartbeat, so killed, stopped",
    raises: r'Did not arrive: rank 1\.\n  rank 1: exited with ValueError: a "bad"\nsample',
    idles: r"Did not arrive: rank 1\.\n  rank 1: alive, but in no collective",
    skips: r"not match that of rank 1\.\n  rank 1: called broadcast\(root 0\) of float32",
    sends_another_shape: r"rank 1: called all_reduce\(SUM\) of float32\[8192\] instead",
    compiles: r"Did not arrive: rank 1\.\n  rank 1: still compiling",
    traces: r"Did not arrive: rank 1\.\n  rank 1: still compiling",
}


def with_fault(fault, culprit=1, **options):
    dist.init_process_group(timeout=seconds(100), **options)
    x = torch.ones(ELEMENTS, device="tpu")
    # Once a program has been agreed on, the XLA transport launches it without asking.
    reduce_and_read(x)
    dist.broadcast(x, 0)
    reduce_and_read(x[::2])
    dist.barrier()
    dist.group.WORLD.set_timeout(seconds(TIMEOUT))
    # Until the heartbeat has quickened to suit it.
    time.sleep(0.3)
    if dist.get_rank() == culprit:
        return fault(x)
    message, waited = attempt(lambda: reduce_and_read(x))
    assert attempt(lambda: dist.barrier())[0] == message
    dist.destroy_process_group()
    return message, waited


def assert_names_the_culprit(value, fault):
    message, waited = value
    assert f"all_reduce(SUM) of float32[{ELEMENTS}], collective #5 of group 0" in message
    assert re.search(FINDINGS[fault], message), message
    assert waited < TIMEOUT + SLACK


QUICK = (killed, stopped, raises, skips, sends_another_shape, compiles)


@pytest.mark.parametrize(
    "fault", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FINDINGS]
)
def test_the_other_processes_name_a_faulty_one(fault):
    outcomes = launch(with_fault, 3, fault, wait_for=(0, 2))
    for survivor in outcomes[::2]:
        assert survivor.status == 0, survivor.output
        assert_names_the_culprit(survivor.value, fault)


def with_fault_on_a_thread(rank, store, fault):
    return with_fault(fault, store=store, rank=rank, world_size=3, backend="tpu_dist")


@pytest.mark.parametrize("fault", [idles, skips, sends_another_shape])
def test_a_launched_xla_collective_is_given_up_and_the_process_exits(fault):
    for value in on_threads(with_fault_on_a_thread, 3, fault)[::2]:
        assert_names_the_culprit(value, fault)


def breaks_a_promise(rank=-1, store=None):
    dist.init_process_group("tpu_dist", store=store, rank=rank, world_size=2, timeout=seconds(10))
    x = torch.ones(4, device="tpu")

    @torch.tpu.distributed.spmd_safe
    def step(differs):
        y = x.cos() if differs else x.sin()
        for _ in range(3):
            dist.all_reduce(y.mul_(2))
        return y

    step(differs=False).cpu()
    message, _ = attempt(lambda: step(differs=dist.get_rank() == 1).cpu())
    return message, (x + 1).sum().item()


@pytest.mark.parametrize("start", [results, on_threads])
def test_ranks_that_differ_inside_spmd_safe_are_stopped_before_they_launch(start):
    for rank, (message, unharmed) in enumerate(start(breaks_a_promise, 2)):
        assert re.search(f"collective #4 .*\n  rank {1 - rank}: ran another program", message)
        assert unharmed == 8


def hosts_the_store(listener, fault):
    rank = int(os.environ["RANK"])
    store = dist.TCPStore(*listener.getsockname()) if rank else listening_store(listener)
    listener.close()
    return with_fault(fault, culprit=0, store=store, rank=rank, world_size=2)


@pytest.mark.parametrize("fault", [killed, stopped, raises])
def test_losing_the_host_of_the_store_is_no_hang_either(fault):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, survivor = launch(
            hosts_the_store, 2, listener, fault, wait_for=[1], TORCHELASTIC_USE_AGENT_STORE=None
        )
    assert survivor.status == 0, survivor.output
    message, waited = survivor.value
    assert ("rank 0: exited with" if fault is raises else "Its host is rank 0") in message
    assert waited < TIMEOUT + SLACK


def other_mistakes():
    dist.init_process_group(timeout=seconds(100))
    rank, x = dist.get_rank(), torch.ones(4, device="tpu")
    groups = [dist.new_group() for _ in range(4)]
    dist.barrier()
    for group in (dist.group.WORLD, *groups):
        group.set_timeout(seconds(TIMEOUT))
    errors = [
        attempt(lambda: (dist.recv if rank else dist.send)(x[rank:], 1 - rank, groups[0])),
        attempt(lambda: dist.all_to_all_single(x, x.clone(), [2, 2], [1, 3], groups[1])),
        attempt(
            lambda: (
                dist.all_reduce(x[: 4 * rank], group=groups[2])
                or time.sleep(1)
                or dist.barrier(groups[2])
            )
        ),
    ]
    # Each group fails by itself.
    dist.barrier()
    dist.all_reduce(x)
    assert x.tolist() == [2] * 4
    errors.append(attempt(dist.barrier) if rank == 0 else (idles(x), 0))
    return [message for message, _ in errors]


def test_sends_splits_empty_tensors_and_barriers_are_watched_too():
    send, splits, empty, barrier = results(other_mistakes, 2)[0]
    assert "collective #1 from rank 0 to rank 1 in group 1" in send
    assert "rank 1: called send/recv(tag 0) of float32[3] instead" in send
    assert "rank 0 sends 1 elements to rank 0, which expects 2" in splits
    assert "rank 1: called all_reduce(SUM) of float32[4] instead" in empty
    assert re.search(r"barrier, collective #4 of group 0, timed out .* not arrive: rank 1", barrier)


def interrupted():
    dist.init_process_group(timeout=seconds(100))
    x = torch.ones(4, device="tpu")
    if dist.get_rank() == 0:
        work = dist.all_reduce(x, async_op=True)
        assert not work.is_completed()
        assert "still under way" in attempt(lambda: work.wait(seconds(0.05)))[0]
        # A background job starts with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            work.wait()
    dist.all_reduce(torch.ones(1))
    work.wait() if dist.get_rank() == 0 else dist.all_reduce(x)
    return x.tolist()


def test_a_wait_can_be_interrupted_and_loses_nothing():
    assert results(interrupted, 2) == [[2] * 4] * 2


def kill_rank_one_at_step_two(step):
    if step == 2:
        dist.group.WORLD.set_timeout(seconds(TIMEOUT))
        if dist.get_rank() == 1:
            killed(None)


def test_a_job_whose_rank_is_killed_resumes_from_its_checkpoint(tmp_path):
    cache = {"TORCH_TPU_CACHE_DIR": tmp_path / "cache"}
    survivor, _ = launch(train_from_checkpoint, 2, tmp_path, 4, kill_rank_one_at_step_two, **cache)
    assert survivor.status == 1
    assert re.search("DistBackendError: tpu_dist: all_gather .* rank 1", survivor.output)
    want_losses, want_weights = strategies.reference(steps=4)
    for outcome in results(train_from_checkpoint, 2, tmp_path, 4, **cache):
        assert_matches(outcome, (want_losses[2:], want_weights), "resumed")
