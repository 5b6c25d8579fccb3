"""Random programs whose steps keep differing. A seed fixes the program and every choice in it."""

from __future__ import annotations

import random
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .jobs import Job, scaled

Block = Callable[[Tensor], Tensor]
WIDTH = 256
# Smooth, and shrinking differences or nearly, so that two devices' results stay close.
_OPS: tuple[Block, ...] = (
    torch.tanh,
    torch.sin,
    nn.functional.silu,
    lambda x: 0.9 * x + 0.1,
    lambda x: x - 0.5 * x.mean(-1, keepdim=True),
    lambda x: 0.5 * (x + x.flip(-1)),
    lambda x: x.roll(1, -1),
    lambda x: x + x.softmax(-1),
    lambda x: x * (1 + x.square().mean(-1, keepdim=True)).rsqrt(),
)


class Program:
    """Each method draws a block's structure. The block draws its own choices at every call."""

    def __init__(self, seed: int) -> None:
        self.draw, self.weights = random.Random(seed), nn.ModuleList()
        kinds = (self.chain, self.loop, self.branch, self.branch_for_each_row, self.tail)
        self.blocks = [self.layer(), *(kind() for kind in self.draw.choices(kinds, k=4))]
        self.trains, self.rows_vary = self.draw.random() < 0.6, self.draw.random() < 0.4

    def chain(self, longest: int = 30) -> Block:
        ops = self.draw.choices(_OPS, k=self.draw.randint(1, longest))

        def run(x: Tensor) -> Tensor:
            for op in ops:
                x = op(x)
            return x

        return run

    def layer(self) -> Block:
        linear, after = nn.Linear(WIDTH, WIDTH), self.chain(3)
        self.weights.append(linear)
        return lambda x: after(linear(x))

    def loop(self) -> Block:
        body, most, reads = self.layer(), self.draw.randint(4, 24), self.draw.random() < 0.5

        def run(x: Tensor) -> Tensor:
            for _ in range(self.draw.randint(1, most)):
                x = 0.9 * x + 0.1 * body(x)
                if reads and not x.isfinite().all():
                    raise FloatingPointError("the loop diverged")
            return x

        return run

    def branch(self) -> Block:
        arms = [self.draw.choice((self.layer, self.chain))() for _ in range(3)]
        return lambda x: self.draw.choice(arms)(x)

    def branch_for_each_row(self) -> Block:
        arms, rows = [self.chain(3) for _ in range(3)], self.draw.randint(3, 8)

        def run(x: Tensor) -> Tensor:
            changed = x.clone()
            for row in range(rows):
                changed[row] = self.draw.choice(arms)(x[row])
            return changed

        return run

    def tail(self) -> Block:
        """Works on the rows after one that varies."""
        body = self.chain(6)

        def run(x: Tensor) -> Tensor:
            start = self.draw.randrange(len(x))
            return torch.cat([x[:start], body(x[start:])])

        return run


def job(seed: int) -> Job:
    def run(device: str, scale: float) -> list[float]:
        torch.manual_seed(seed)
        program, results = Program(seed), []
        optimizer = torch.optim.SGD(program.weights.to(device).parameters(), 0.01)
        for _ in range(scaled(200, scale)):
            rows = program.draw.randint(64, 1024) if program.rows_vary else 512
            x = batch = torch.randn(rows, WIDTH).to(device)
            with torch.set_grad_enabled(program.trains):
                for block in program.blocks:
                    x = block(x)
            if program.trains:
                optimizer.zero_grad()
                (x - batch).square().mean().backward()
                optimizer.step()
            # The loss barely depends on x where x is small, so it would be a poor check.
            results.append((x.detach() * batch).sum(1).norm().item())
        return results

    return run
