import concurrent.futures
import contextlib

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import to_cpu
from tools import simulator

EXECUTE, COMPILE = "LoadedExecutable_Execute", "Client_Compile"
UPLOAD, DOWNLOAD = "Client_BufferFromHostBuffer", "Buffer_ToHostBuffer"


class Counted:
    """Counts the simulator's calls of one name from now on."""

    def __init__(self, name):
        torch.tpu.synchronize()
        self.name, self.start = name, simulator.count(name)

    def __call__(self):
        return simulator.count(self.name) - self.start

    def reach(self, count):
        simulator.wait_for(self.name, self.start + count)


@contextlib.contextmanager
def in_background(function):
    """Yields its future. The simulator lets go before the thread is joined."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(function)
        except BaseException:
            simulator.reset()
            raise


def cut():
    """Sends what is recorded on its way, and waits for nothing."""
    torch.tpu.current_stream().query()


class Trainer:
    """A model whose layers are long enough to be programs of their own."""

    def __init__(self, device="tpu", layers=4):
        torch.manual_seed(0)
        blocks = [
            [nn.Linear(8, 8), *(kind() for kind in (nn.Tanh, nn.Softsign, nn.Tanhshrink) * 7)]
            for _ in range(layers)
        ]
        inner = (module for block in blocks for module in (*block, nn.LayerNorm(8)))
        self.model = nn.Sequential(nn.Embedding(10, 8), *inner, nn.Linear(8, 10)).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.device = device

    def backward(self, tokens=(1, 2, 3)):
        self.optimizer.zero_grad()
        tokens = torch.tensor(tokens).to(self.device)
        loss = F.cross_entropy(self.model(tokens), tokens)
        loss.backward()
        return loss

    def step(self, tokens=(1, 2, 3)):
        loss = self.backward(tokens)
        self.optimizer.step()
        return loss

    def state(self):
        moments = [(x["exp_avg"], x["exp_avg_sq"]) for x in self.optimizer.state.values()]
        return to_cpu([list(self.model.parameters()), moments])
