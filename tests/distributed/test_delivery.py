"""A result is there after `wait()` on any thread, and after each kind of synchronisation."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from tests.distributed.ranks import on_threads, results, seconds


def poll(query):
    while not query():
        time.sleep(0.001)


def recorded_event():
    event = torch.Event("tpu")
    event.record()
    return event


SYNCHRONISATIONS = [
    lambda: torch.tpu.synchronize(),
    lambda: torch.accelerator.synchronize(),
    lambda: torch.tpu.current_stream().synchronize(),
    lambda: poll(torch.tpu.current_stream().query),
    lambda: recorded_event().synchronize(),
    lambda: poll(recorded_event().query),
    lambda: dist.barrier(),
    lambda: dist.all_reduce(torch.ones(1, device="tpu")),
]


def filled(value, size=2):
    return torch.full((size,), float(value)).to("tpu")


def after_each_synchronisation(rank):
    for synchronise in SYNCHRONISATIONS:
        total, message = filled(1), filled(rank)
        works = [dist.all_reduce(total, async_op=True)]
        works.append(dist.isend(message, 0) if rank else dist.irecv(message, 1))
        synchronise()
        assert (total + message).tolist() == [3, 3]
        # A result is written only once.
        total.zero_()
        assert all(work.wait() for work in works) and total.tolist() == [0, 0]


def as_the_input_of_the_next(rank):
    total, echo = filled(1), filled(0)
    dist.all_reduce(total, async_op=True)
    if rank == 0:
        dist.send(total, 1)
        dist.recv(echo, 1)
    else:
        dist.irecv(echo, 0)
        dist.send(echo, 0)
    assert echo.tolist() == [2, 2]


def after_waits_on_two_threads(_rank):
    for _ in range(10):
        total, seen = filled(1, 1 << 20), []
        work = dist.all_reduce(total, async_op=True)

        def read(work=work, total=total, seen=seen):
            work.wait()
            seen.append(total[0].item())

        other = threading.Thread(target=read)
        other.start()
        read()
        other.join()
        assert seen == [2, 2]


def before_the_message_is_sent(rank):
    """Only over Gloo, since a chip would wait at the receive."""
    event, message = recorded_event(), filled(rank)
    if rank == 0:
        dist.irecv(message, 1)
        event.synchronize()
        assert event.query() and not torch.tpu.current_stream().query()
    dist.barrier()
    if rank == 1:
        dist.send(message, 0)
    torch.tpu.synchronize()
    assert message.tolist() == [1, 1]


def deliveries(rank=-1, store=None):
    dist.init_process_group("tpu_dist", store=store, rank=rank, world_size=2, timeout=seconds(60))
    checks = [after_each_synchronisation, as_the_input_of_the_next, after_waits_on_two_threads]
    for check in checks + [before_the_message_is_sent] * (store is None):
        check(dist.get_rank())
    dist.destroy_process_group()
    return "passed"


@pytest.mark.parametrize("start", [results, pytest.param(on_threads, marks=pytest.mark.slow)])
def test_a_result_is_there_once_it_has_been_waited_for_in_any_way(start):
    assert start(deliveries, 2) == ["passed"] * 2
