"""Runs cases in forked workers, so that an abort or a hang is a result like any other."""

import collections
import multiprocessing
import multiprocessing.connection
import time

import torch

TIMEOUT_S = 600


class _Worker:
    def __init__(self, cases):
        self.pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=self._serve, args=(cases, theirs), daemon=True)
        self.process.start()
        theirs.close()

    @staticmethod
    def _serve(cases, pipe):
        torch.set_num_threads(1)
        while True:
            pipe.send(cases[pipe.recv()].run())

    def give(self, number):
        self.number, self.start = number, time.monotonic()
        self.pipe.send(number)

    def stop(self):
        self.process.kill()
        self.process.join()


def run_all(cases, jobs):
    """Yields outcomes as they come. The calling process must not have used the device."""
    waiting = collections.deque(range(len(cases)))
    idle, busy = [], []
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(cases))
                busy[-1].give(waiting.popleft())
            ready = multiprocessing.connection.wait([worker.pipe for worker in busy], timeout=5)
            for worker in list(busy):
                seconds = time.monotonic() - worker.start
                if worker.pipe not in ready and seconds < TIMEOUT_S:
                    continue
                busy.remove(worker)
                try:
                    if worker.pipe not in ready:
                        raise TimeoutError(f"no result after {TIMEOUT_S} s")
                    outcome = worker.pipe.recv()
                    idle.append(worker)
                except (EOFError, OSError) as error:
                    worker.stop()
                    detail = f"{error!r}, exit status {worker.process.exitcode}"
                    case = cases[worker.number]
                    outcome = {
                        "id": case.id,
                        "status": "crashed",
                        "detail": detail,
                        "fallbacks": [],
                    }
                yield outcome | {"seconds": round(seconds, 2)}
    finally:
        for worker in idle + busy:
            worker.stop()
