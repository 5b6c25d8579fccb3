"""Starts the real vLLM or SGLang server on loopback, for the benchmarks and the tests."""

from __future__ import annotations

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import openai
import psutil
from huggingface_hub import snapshot_download

PROJECT = Path(__file__).resolve().parents[1]
ENGINES = ("vllm", "sglang")
_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "TPU_SKIP_MDS_QUERY": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
# The plugins' own defaults, repeated so that a fault in them opens no port on a real network.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1", "VLLM_HOST_IP": "127.0.0.1"}
_COMMANDS = {
    "vllm": "-m vllm.entrypoints.cli.main serve {} --enable-prompt-tokens-details",
    "sglang": "-m sglang.launch_server --device tpu --model-path {} --enable-cache-report",
}
# vLLM's name for each setting, and SGLang's.
_FLAGS = {
    "dtype": ("--dtype", "--dtype"),
    "length": ("--max-model-len", "--context-length"),
    "pool_tokens": ("--num-gpu-blocks-override", "--max-total-tokens"),
    "ranks": ("--tensor-parallel-size", "--tp-size"),
    "sequences": ("--max-num-seqs", "--max-running-requests"),
    "step_tokens": ("--max-num-batched-tokens", "--chunked-prefill-size"),
}
# The arguments that turn n-gram speculation on, with seven drafts.
DRAFTS = {
    "vllm": [
        "--speculative-config",
        '{"method": "ngram", "num_speculative_tokens": 7, '
        '"prompt_lookup_min": 2, "prompt_lookup_max": 8}',
    ],
    "sglang": ["--speculative-algorithm", "NGRAM"],
}
# What each logs last as it starts. SGLang answers before its own first request has ended.
_READY = {"vllm": "startup complete", "sglang": "ready to roll", "llama.cpp": "server is listening"}
_PAGE_SIZE = 16
_START_SECONDS = 600


def downloaded(name: str) -> str:
    """A model's folder. The servers themselves are kept offline."""
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def smollm2() -> str:
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


def python_of(engine: str) -> Path:
    python = PROJECT / f".venv-{engine}" / "bin" / "python"
    if not python.exists():
        raise FileNotFoundError(f"{engine} is not set up. Run `make setup-{engine}`.")
    return python


def environment(
    variables: Mapping[str, str] | None = None, *, isolated: bool = False
) -> dict[str, str]:
    """In an `isolated` network, where the engine listens is left to the plugin."""
    merged = {name: value for name, value in os.environ.items() if name not in _LOOPBACK}
    # The development mode adds vLLM's routes for the workers' metrics and to empty its cache.
    merged |= _OFFLINE | {"VLLM_SERVER_DEV_MODE": "1"} | dict(variables or {})
    if not isolated:
        meeting = Path(tempfile.gettempdir(), f"sglang-{uuid.uuid4()}")
        merged |= _LOOPBACK | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": meeting.as_uri()}
    # Each of an engine's processes would compile thousands of modules again.
    merged.pop("PYTHONDONTWRITEBYTECODE", None)
    return merged


class Server:
    def __init__(self, engine: str, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self.engine, self.process, self._log = engine, process, log
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=300
        )

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def fetch(self, path: str, body: object = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=60) as response:
            return str(response.read().decode())

    def metrics(self) -> dict[str, Any]:
        """Rank 0's `torch.tpu.metrics()`, and its `memory_allocated`."""
        if self.engine == "vllm":
            answer = json.loads(self.fetch("/collective_rpc", {"method": "tpu_metrics"}))
            return dict(answer["results"][0])
        return dict(json.loads(self.fetch("/server_info"))["internal_states"][0]["tpu_metrics"])

    def metrics_at_rest(self) -> dict[str, Any]:
        """Once it launches nothing more."""
        launches = None
        while (metrics := self.metrics())["launches"] != launches:
            launches = metrics["launches"]
            time.sleep(0.5)
        return metrics

    def forget_prefixes(self) -> None:
        self.fetch(
            "/reset_prefix_cache" if self.engine == "vllm" else "/flush_cache?timeout=30", {}
        )

    def resident_bytes(self) -> int:
        parent = psutil.Process(self.process.pid)
        return sum(process.memory_info().rss for process in [parent, *parent.children(True)])

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while _READY[self.engine] not in self.log():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.engine} did not start:\n{self.log()[-20000:]}")
            time.sleep(0.2)


def free_port() -> int:
    """Below those that the kernel hands out, which a client may take while the engine starts."""
    while True:
        port = random.SystemRandom().randrange(10000, 20000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


@contextlib.contextmanager
def serving(
    engine: str,
    model: str | Path,
    arguments: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
    *,
    isolated: bool = False,
    **settings: str | int,
) -> Iterator[Server]:
    """Serves a model's folder under the name "model". `settings` are the keys of `_FLAGS`."""
    port = free_port()
    if engine == "vllm" and "pool_tokens" in settings:
        settings["pool_tokens"] = int(settings["pool_tokens"]) // _PAGE_SIZE + 1
    command = [str(python_of(engine)), *(word.format(model) for word in _COMMANDS[engine].split())]
    command += ["--port", str(port), "--served-model-name", "model"]
    command += [] if isolated else ["--host", "127.0.0.1"]
    for name, value in settings.items():
        command += [_FLAGS[name][ENGINES.index(engine)], str(value)]
    with running(
        engine, [*command, *arguments], port, environment(variables, isolated=isolated)
    ) as server:
        yield server


@contextlib.contextmanager
def running(
    engine: str, command: Sequence[str], port: int, variables: Mapping[str, str]
) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command,
            env=variables,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            server = Server(engine, process, port, Path(log.name))
            server.wait_until_ready()
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
