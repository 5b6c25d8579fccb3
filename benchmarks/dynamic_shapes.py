"""What it costs that sizes vary."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from .models import llama
from .real_models import generation
from .timing import Figure, Work, interleaved, tpu

# Evenly spread over 20 to 120. Each needs programs of its own at its exact size.
LENGTHS = range(25, 120, 10)


def growing_cache(rounds: int) -> Iterator[Figure]:
    tokens = 128
    rivals = {"cpu": generation("cpu", tokens), "fused": generation("tpu", tokens)}
    cpu, fused = interleaved(rivals, max(rounds // 3, 2), least_calls=1).values()
    print(f"growing cache, ms a token: CPU {cpu / tokens * 1e3:.1f}, {fused / tokens * 1e3:.1f}")
    yield Figure("SmolLM2 with a growing cache, speed over CPU", cpu / fused, at_least=1.0)


def bounded_steps(rounds: int) -> Iterator[Figure]:
    model, loss, (tokens,) = llama()
    optimizer = torch.optim.AdamW(model.to("tpu").train().parameters())

    def steps(bounded: bool, lengths: range = LENGTHS) -> Work:
        def run() -> object:
            with tpu.set_dynamic_shapes(bounded):
                for length in lengths:
                    result = loss(tokens[:, :length].contiguous().to("tpu"))
                    optimizer.zero_grad()
                    result.backward()
                    optimizer.step()
            return result

        return run

    # The first length that a job sees stays exact, so it is none of those that are timed.
    steps(True, range(126, 127))()
    rivals = {"fused exact": steps(False), "fused bounded": steps(True)}
    exact, bounded = (s / len(LENGTHS) for s in interleaved(rivals, rounds, least_calls=1).values())
    print(f"llama, ms a step: exact {exact * 1e3:.1f}, bounded {bounded * 1e3:.1f}")
    yield Figure("a bounded step's time over an exact one's", bounded / exact, at_most=1.3)
