"""How busy the servers keep the device while they decode, behind simulated delays.

No figure here is a TPU's. The simulator repeats each program's results, so that the cores have
only the host's work, as beside a chip.
"""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from tools.servers import ENGINES, PROJECT, Server, serving, smollm2

from .pipeline import DEVICE_OVER_HOST
from .timing import Figure

REQUESTS, TOKENS = 16, 400
_SETTINGS: Any = {
    "length": 512,
    "sequences": REQUESTS,
    "step_tokens": REQUESTS,
    "pool_tokens": 8192,
}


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
        probe = f"import benchmarks.serving_probe as probe\nprobe.start({scratch!r})\n"
        (folder / "sitecustomize.py").write_text(probe)
        variables = {"TORCH_TPU_PLATFORM": "simulated", "PYTHONPATH": f"{folder}:{PROJECT}"}
        for engine in ENGINES:
            with serving(engine, smollm2(), (), variables, **_SETTINGS) as server:
                _decode(server, folder, 0)
                samples = [_measure(server, folder) for _ in range(max(rounds // 2, 1))]
            busy, host, launches = map(statistics.median, zip(*samples, strict=True))
            print(f"{engine}: a step is {launches} launches, and {host:.1f} ms of the host's")
            yield Figure(f"{engine}, busy share (simulated)", busy, at_least=0.9)
