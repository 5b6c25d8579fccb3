"""vLLM and SGLang on "tpu", through HTTP, beside transformers on the CPU. SmolLM2, in float32."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import operator
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tools.servers import ENGINES, Server, serving, smollm2

from .timing import Figure

# By the number of clients: the requests in a round, and the target.
LOADS = {1: (3, 1.2), 16: (32, 2.0)}
POOLS = (4096, 65536)
CONTEXTS = (16, 2048)


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


class Times(NamedTuple):
    """Seconds from the start of a request."""

    first_token: float
    last_token: float


Rival = Callable[[Sequence[Request], int], list[Times]]


def _prompt(choose: random.Random, length: int) -> list[int]:
    """Random, so that no prefix is in a cache."""
    return [choose.randrange(100, 49000) for _ in range(length)]


def _stream(server: Server, request: Request) -> Times:
    start, arrivals = time.perf_counter(), []
    for chunk in server.client.completions.create(
        model="model",
        prompt=request.prompt,
        max_tokens=request.new_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    ):
        arrivals.append(time.perf_counter() - start)
        usage = chunk.usage
    if usage is None or usage.completion_tokens != request.new_tokens:
        raise RuntimeError(f"{server.engine} made {usage}, not {request.new_tokens} tokens")
    return Times(arrivals[0], arrivals[-1])


def _served(server: Server, requests: Sequence[Request], clients: int) -> list[Times]:
    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        return list(pool.map(functools.partial(_stream, server), requests))


def _padded_batch(model: Any, batch: Sequence[Request]) -> Times:
    width = max(len(request.prompt) for request in batch)
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in batch])
    start, arrivals = time.perf_counter(), []

    def note(_tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        arrivals.append(time.perf_counter() - start)
        return logits

    model.generate(
        tokens,
        attention_mask=(tokens != 0).long(),
        max_new_tokens=max(request.new_tokens for request in batch),
        do_sample=False,
        eos_token_id=[],
        logits_processor=[note],
    )
    return Times(arrivals[0], arrivals[-1])


def _batched(model: Any, requests: Sequence[Request], size: int) -> list[Times]:
    return [_padded_batch(model, requests[i : i + size]) for i in range(0, len(requests), size)]


def _compare(rivals: dict[str, Rival], clients: int, rounds: int) -> dict[str, list[float]]:
    """Each round's tokens a second, of those asked for. The rivals take turns at going first."""
    choose, names = random.Random(clients), list(rivals)
    speeds: dict[str, list[float]] = {name: [] for name in names}
    waits: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        requests = [
            Request(_prompt(choose, choose.randint(16, 256)), choose.randint(16, 128))
            for _ in range(LOADS[clients][0])
        ]
        tokens = sum(request.new_tokens for request in requests)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            # Whatever went cold during the others' turns is not counted.
            rivals[name]([Request(list(range(100, 132)), 8)] * 2, 2)
            start = time.perf_counter()
            waits[name] += [times.first_token for times in rivals[name](requests, clients)]
            speeds[name].append(tokens / (time.perf_counter() - start))
    for name in names:
        print(
            f"{name}, {clients} at once: {', '.join(f'{x:.1f}' for x in speeds[name])} tokens a "
            f"second, first token after {statistics.median(waits[name]) * 1e3:.0f} ms"
        )
    return speeds


def serving_speed(rounds: int) -> Iterator[Figure]:
    """The engines have their default settings, but for the dtype."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(smollm2(), dtype=torch.float32)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serving(e, smollm2(), dtype="float32")) for e in ENGINES]
        rivals: dict[str, Rival] = {"transformers": functools.partial(_batched, model)}
        rivals |= {server.engine: functools.partial(_served, server) for server in servers}
        for clients, (_, target) in LOADS.items():
            speeds = _compare(rivals, clients, max(rounds // 4, 1))
            for engine in ENGINES:
                ratio = statistics.median(
                    map(operator.truediv, speeds[engine], speeds["transformers"])
                )
                yield Figure(f"{engine} over transformers, {clients} at once", ratio, target)
        for server in servers:
            fallbacks = sum(server.metrics()["fallbacks"].values())
            yield Figure(f"{server.engine}, CPU fallbacks", fallbacks, at_most=0)


def _step_seconds(servers: dict[int, Server], rounds: int) -> dict[tuple[int, int], float]:
    """By pool and context. A prompt is repeated, so that only its first use is prefilled."""
    choose = random.Random(0)
    requests = {length: Request(_prompt(choose, length), 17) for length in CONTEXTS}
    cases = [(pool, length) for pool in servers for length in CONTEXTS]
    samples: dict[tuple[int, int], list[float]] = {case: [] for case in cases}
    for _ in range(rounds):
        for pool, length in choose.sample(cases, len(cases)):
            first, last = _stream(servers[pool], requests[length])
            samples[pool, length].append((last - first) / (requests[length].new_tokens - 1))
    return {case: statistics.median(seconds) for case, seconds in samples.items()}


def serving_step(rounds: int) -> Iterator[Figure]:
    settings: Any = {"dtype": "float32", "length": 4000, "sequences": 1, "step_tokens": 64}
    for engine in ENGINES:
        with contextlib.ExitStack() as stack:
            servers = {
                pool: stack.enter_context(serving(engine, smollm2(), pool_tokens=pool, **settings))
                for pool in POOLS
            }
            seconds = _step_seconds(servers, rounds)
        for (pool, length), step in seconds.items():
            print(f"{engine}, {length} tokens in a pool of {pool}: {step * 1e3:.1f} ms a step")
        growth = max(seconds[POOLS[1], length] / seconds[POOLS[0], length] for length in CONTEXTS)
        yield Figure(f"{engine}, decode step with 16 times the pool", growth, at_most=1.1)
