"""How well the host, the compiler and the device overlap, behind simulated delays.

No figure here is a TPU's. The decoder is deep but so narrow that its arithmetic is small beside the
delays. Each plugin gets a new process with no disk cache.
"""

from __future__ import annotations

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from tools import simulator

from .alone import ENVIRONMENT
from .timing import Figure, tpu

LAYERS, VOCABULARY, BATCH, LENGTH = 32, 64, 2, 16
DEVICE_OVER_HOST = 1.2
COMPILE_THREADS, COMPILE_SECONDS = 8, 3.0
TRANSFER_SECONDS = 0.0002
# Long enough that downloads which are started together are surely under way together.
SLOW_DOWNLOAD_SECONDS = 0.02
WARM_UP_STEPS, STEPS, TOKENS = 4, 12, 8
RAGGED_LENGTHS = (9, 13, 11, 15, 10, 14, 12)


class Decoder:
    def __init__(self) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = AutoConfig.for_model(
            "llama", vocab_size=VOCABULARY, num_hidden_layers=LAYERS, **sizes
        )
        self.model = AutoModelForCausalLM.from_config(config).to("tpu")
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def decode(self, prompt: Tensor) -> None:
        tokens, cache = prompt, None
        for _ in range(TOKENS):
            output = self.model(input_ids=tokens, cache=cache, use_cache=True)
            tokens, cache = output.logits[:, -1:].argmax(-1), output.cache
            tokens.item()


def _batch(length: int = LENGTH, rows: int = BATCH) -> Tensor:
    return torch.randint(VOCABULARY, (rows, length)).to("tpu")


def _counted(work: Callable[[], object], *names: str) -> list[int]:
    tpu.synchronize()
    before = [simulator.count(name) for name in names]
    work()
    tpu.synchronize()
    return [simulator.count(name) - count for name, count in zip(names, before, strict=True)]


def _compiles_at_once(decoder: Decoder, batch: Tensor) -> float:
    simulator.delay("compile", COMPILE_SECONDS)
    summed, elapsed = _counted(
        lambda: [decoder.step(batch) for _ in range(WARM_UP_STEPS)],
        "compile_nanoseconds",
        "compiling_nanoseconds",
    )
    simulator.reset()
    return summed / elapsed


def _host_seconds(decoder: Decoder, batch: Tensor, steps: int) -> float:
    """The CPU time of a step in this thread, which leaves out all waiting."""
    samples = []
    for _ in range(steps):
        tpu.synchronize()
        start = time.thread_time()
        decoder.step(batch)
        samples.append(time.thread_time() - start)
    return statistics.median(samples)


def _busy_share(steps: Iterable[object]) -> float:
    """From the end of the first few steps to that of the last, with no wait at either."""
    marks = [(time.perf_counter_ns(), simulator.count("busy_nanoseconds")) for _ in steps]
    tpu.synchronize()
    (start, busy_before), (end, busy) = marks[WARM_UP_STEPS - 1], marks[-1]
    return (busy - busy_before) / (end - start)


def _logged_steps(decoder: Decoder, steps: int) -> Iterator[None]:
    rows = TensorDataset(torch.randint(VOCABULARY, (steps * BATCH, LENGTH)))
    last_loss = None
    for (batch,) in DataLoader(rows, BATCH, pin_memory=True):
        loss = decoder.step(batch.to("tpu", non_blocking=True))
        if last_loss is not None:
            last_loss.item()
        last_loss = loss
        yield


def _trips_for_a_token(decoder: Decoder) -> float:
    prompt = _batch(4, rows=1)
    # The first run finds which sizes vary, and the second compiles what is left.
    for _ in range(2):
        decoder.decode(prompt)
    simulator.delay("download", SLOW_DOWNLOAD_SECONDS)
    (trips,) = _counted(lambda: decoder.decode(prompt), "round_trips")
    return trips / TOKENS


def _downloads_for_a_ragged_batch(decoder: Decoder) -> float:
    """Beyond those of a step whose batch is on the device and padded, which are of its checks."""

    def downloads(batches: Iterable[Tensor]) -> int:
        return _counted(lambda: [decoder.step(x) for x in batches], "Buffer_ToHostBuffer")[0]

    downloads(map(_batch, RAGGED_LENGTHS))
    ragged = downloads(map(_batch, RAGGED_LENGTHS)) / len(RAGGED_LENGTHS)
    resident = [_batch(RAGGED_LENGTHS[0])]
    downloads(resident)
    return ragged - downloads(resident)


def measure(rounds: int) -> dict[str, float]:
    decoder, batch = Decoder(), _batch()
    figures = {"compiles_at_once": _compiles_at_once(decoder, batch)}
    (launches,) = _counted(lambda: decoder.step(batch), "LoadedExecutable_Execute")
    figures["launches"] = launches

    # The host's speed drifts, so each round measures it anew.
    samples, steps = [], WARM_UP_STEPS + STEPS
    for _ in range(rounds):
        simulator.reset()
        host = _host_seconds(decoder, batch, STEPS // 2)
        simulator.delay("launch", DEVICE_OVER_HOST * host / launches)
        plain = _busy_share(map(decoder.step, itertools.repeat(batch, steps)))
        for kind in ("upload", "download"):
            simulator.delay(kind, TRANSFER_SECONDS)
        samples.append((host, plain, _busy_share(_logged_steps(decoder, steps))))
    medians = map(statistics.median, zip(*samples, strict=True))
    figures |= dict(zip(("host_seconds", "busy", "busy_with_loader"), medians, strict=True))
    figures["trips"] = _trips_for_a_token(decoder)
    simulator.reset()
    figures["ragged"] = _downloads_for_a_ragged_batch(decoder)
    if fallbacks := tpu.metrics()["fallbacks"]:
        raise RuntimeError(f"the decoder ran these on the CPU: {fallbacks}")
    return figures


def _measured_on(platform: str, rounds: int) -> dict[str, float]:
    variables = {
        "TORCH_TPU_PLATFORM": platform,
        "TORCH_TPU_CACHE_DIR": "none",
        "TORCH_TPU_COMPILE_THREADS": str(COMPILE_THREADS),
    }
    command = [sys.executable, "-m", __name__, str(rounds)]
    figures: dict[str, float] = json.loads(
        subprocess.check_output(command, env=ENVIRONMENT | variables)
    )
    return figures


def pipeline(rounds: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        unknown = str(simulator.copy_as_unknown_plugin(Path(folder)))
        for name, platform in (("simulated TPU", "simulated"), ("simulated, by path", unknown)):
            got = _measured_on(platform, rounds)
            host = got["host_seconds"] * 1e3
            print(
                f"{name}: a step is {got['launches']} launches, {host:.0f} ms of the host's and "
                f"{DEVICE_OVER_HOST * host:.0f} ms of the device's",
                flush=True,
            )
            yield Figure(f"{name}: busy share", got["busy"], at_least=0.95)
            yield Figure(f"{name}: busy, loader and reads", got["busy_with_loader"], at_least=0.9)
            yield Figure(f"{name}: compiles at once", got["compiles_at_once"], at_least=4)
            yield Figure(f"{name}: round trips for a token", got["trips"], at_most=1)
            yield Figure(f"{name}: downloads, ragged batch", got["ragged"], at_most=0)


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
