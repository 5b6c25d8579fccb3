"""Runs cases in forked workers, so that an abort or a hang is a result like any other."""

import collections
import gc
import multiprocessing
import multiprocessing.connection
import time

import torch

from .case import outcome_of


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


def run_all(cases, jobs, timeout):
    """Yields outcomes as they come. The calling process must not have used the device."""
    waiting = collections.deque(range(len(cases)))
    idle, busy = [], []
    # The databases are many objects, which each full collection in a worker would walk and copy.
    gc.freeze()
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(cases))
                busy[-1].give(waiting.popleft())
            ready = multiprocessing.connection.wait([worker.pipe for worker in busy], timeout=5)
            for worker in list(busy):
                seconds = time.monotonic() - worker.start
                if worker.pipe not in ready and seconds < timeout:
                    continue
                busy.remove(worker)
                try:
                    if worker.pipe not in ready:
                        raise TimeoutError(f"no result after {timeout:g} s")
                    outcome = worker.pipe.recv()
                    idle.append(worker)
                except (EOFError, OSError) as error:
                    worker.stop()
                    miss = {
                        "exception": type(error).__name__,
                        "text": f"{error} (exit status {worker.process.exitcode})",
                        "where": "in the worker",
                    }
                    outcome = outcome_of(cases[worker.number].id, "crashed", [miss])
                yield outcome
    finally:
        for worker in idle + busy:
            worker.stop()
