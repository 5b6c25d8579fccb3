"""How busy the servers keep the device while they decode, behind simulated delays.

No figure here is a TPU's. The model is so narrow that its arithmetic is small beside the delays.
"""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt

from tools import simulator
from tools.servers import ENGINES, PROJECT, Server, serving, smollm2

from .pipeline import DEVICE_OVER_HOST
from .timing import Figure

REQUESTS, TOKENS, LAYERS = 16, 400, 10


def _make_model(folder: Path) -> None:
    """It is deep enough to take as many launches as any. The window keeps its steps alike."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, MistralConfig

    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    sizes = {"vocab_size": 256, "hidden_size": 8, "intermediate_size": 8, "sliding_window": 4}
    config = MistralConfig(num_hidden_layers=LAYERS, max_position_embeddings=512, **heads | sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(smollm2()).save_pretrained(folder)


def _decode(server: Server, folder: Path, delay: float) -> tuple[npt.NDArray[np.float64], int]:
    """The probe's counts over the middle half of the decoding, and the launches in a step."""
    (folder / "next").write_text(str(delay))
    (folder / "next").rename(folder / "delay")
    time.sleep(0.1)
    server.client.completions.create(
        model="model",
        prompt=[[100 + i] for i in range(REQUESTS)],
        max_tokens=TOKENS,
        temperature=0,
        extra_body={"ignore_eos": True},
    )
    time.sleep(0.1)
    samples = np.array([json.loads(x) for x in (folder / "samples").read_text().splitlines()[:-1]])
    launches = samples[:, 0] - samples[0, 0]
    first, last = np.searchsorted(launches, [launches[-1] / 4, launches[-1] * 3 / 4])
    return samples[last] - samples[first], round(launches[-1] / TOKENS)


def _measure(server: Server, folder: Path) -> tuple[float, float, int]:
    (launches, _, _, host), a_step = _decode(server, folder, 0)
    (_, busy, elapsed, _), _ = _decode(server, folder, DEVICE_OVER_HOST * host / launches / 1e9)
    return busy / elapsed, host / launches * a_step / 1e6, a_step


def serving_overlap(rounds: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _make_model(folder)
        probe = f"import benchmarks.serving_probe as probe\nprobe.start({scratch!r})\n"
        (folder / "sitecustomize.py").write_text(probe)
        variables = {
            "TORCH_TPU_PLATFORM": str(simulator.copy_as_unknown_plugin(folder)),
            "PYTHONPATH": f"{folder}:{PROJECT}",
        }
        for engine in ENGINES:
            settings = {"sequences": REQUESTS, "step_tokens": 32, "pool_tokens": 16 * 1024}
            with serving(engine, folder, (), variables, dtype="float32", **settings) as server:
                samples = [_measure(server, folder) for _ in range(max(rounds // 2, 1))]
            busy, host, launches = map(statistics.median, zip(*samples, strict=True))
            print(f"{engine}: a step is {launches} launches, and {host:.1f} ms of the host's")
            yield Figure(f"{engine}, busy share (simulated)", busy, at_least=0.9)
