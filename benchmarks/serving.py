"""vLLM and SGLang on "tpu", through HTTP, beside transformers and llama.cpp, with SmolLM2."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import json
import math
import operator
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tools.servers import DRAFTS, ENGINES, PROJECT, Server, serving, smollm2

from . import llama_cpp
from .timing import Figure

# By the number of clients: the requests in a round, and the target over each rival.
LOADS = {1: (3, {"transformers": 1.2}), 16: (32, {"transformers": 3.5, "llama.cpp": 1.0})}
LONGEST = 512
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


def _answer(server: Server, prompt: str | list[int], count: int = 12) -> str:
    options: Any = {"max_tokens": count, "temperature": 0, "extra_body": {"ignore_eos": True}}
    return str(
        server.client.completions.create(model="model", prompt=prompt, **options).choices[0].text
    )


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
        if llama_cpp.program():
            rival = stack.enter_context(llama_cpp.serving(smollm2(), max(LOADS), LONGEST))
            if (
                len({_answer(server, "The capital of France is") for server in (*servers, rival)})
                > 1
            ):
                raise RuntimeError("llama.cpp and the engines give different answers")
            rivals[rival.engine] = functools.partial(_served, rival)
        else:
            print("llama.cpp is left out, since no llama-server is on the path")
        others = list(rivals)
        rivals |= {server.engine: functools.partial(_served, server) for server in servers}
        for clients, (_, targets) in LOADS.items():
            speeds = _compare(rivals, clients, max(rounds // 4, 1))
            for engine, other in itertools.product(ENGINES, others):
                ratio = statistics.median(map(operator.truediv, speeds[engine], speeds[other]))
                name = f"{engine} over {other}, {clients} at once"
                yield Figure(name, ratio, targets.get(other, -math.inf))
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


def _copying_tasks(count: int) -> list[list[int]]:
    """The model is asked to repeat a passage, as it does when it edits or quotes a text."""
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(smollm2())
    words = (PROJECT / "LICENSE").read_text().split()
    passages = (" ".join(words[100 * i :][:100]) for i in range(1, count + 1))
    chats = ([{"role": "user", "content": f"Repeat this text exactly:\n\n{x}"}] for x in passages)
    options = {"add_generation_prompt": True, "return_dict": False}
    return [tokenizer.apply_chat_template(chat, **options) for chat in chats]


def serving_drafts(rounds: int) -> Iterator[Figure]:
    """One client, with the prompt's time included. Without drafts, the steps overlap."""
    settings: Any = {"dtype": "float32", "length": LONGEST, "sequences": 1, "step_tokens": 256}
    for engine in ENGINES:
        with (
            serving(engine, smollm2(), **settings) as plain,
            serving(engine, smollm2(), DRAFTS[engine], **settings) as drafting,
        ):
            seconds = dict.fromkeys((plain, drafting), 0.0)
            for turn, prompt in enumerate(_copying_tasks(max(rounds // 2, 1))):
                answers = set()
                for server in list(seconds)[:: (-1) ** turn]:
                    start = time.perf_counter()
                    answers.add(_answer(server, prompt, 100))
                    seconds[server] += time.perf_counter() - start
                if len(answers) > 1:
                    raise RuntimeError(f"drafts changed the answer of {engine}: {answers}")
        yield Figure(f"{engine}, with drafts over without", seconds[plain] / seconds[drafting], 1.5)


def serving_memory(_rounds: int) -> Iterator[Figure]:
    """What vLLM holds on the device, with a pool of a given size. SGLang holds the same arrays."""
    settings: Any = {"dtype": "bfloat16", "length": 64, "sequences": 1, "step_tokens": 1}
    narrow, held = ["--quantization", "fp8", "--kv-cache-dtype", "fp8"], {}
    for is_narrow, pool in itertools.product((False, True), POOLS):
        with serving("vllm", smollm2(), narrow * is_narrow, pool_tokens=pool, **settings) as server:
            held[is_narrow, pool] = server.metrics()["memory_allocated"]
    token = {
        x: (held[x, POOLS[1]] - held[x, POOLS[0]]) / (POOLS[1] - POOLS[0]) for x in (False, True)
    }
    model = {x: held[x, POOLS[0]] - token[x] * POOLS[0] for x in token}
    config = json.loads(Path(smollm2(), "config.json").read_bytes())
    # As on CUDA, it stays in bfloat16.
    embedding = config["vocab_size"] * config["hidden_size"] * torch.bfloat16.itemsize
    layers = (model[True] - embedding) / (model[False] - embedding)
    yield Figure("memory of the layers in fp8 over bfloat16", layers, at_most=0.55)
    yield Figure("the same with the embedding", model[True] / model[False])
    yield Figure(
        "memory of the cache in fp8 over bfloat16", token[True] / token[False], at_most=0.55
    )
