"""Trains a character-level GPT on a text file, and prints a sample."""

from __future__ import annotations

import argparse
import sys
import time
from itertools import islice
from pathlib import Path

import torch
from corpus import Corpus, project_text, read_text
from model import GPT
from tqdm import trange

WARM_UP_STEPS = 3


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=Path, help="default: this project's docs and source"
    )
    parser.add_argument("--device", default="tpu")
    sizes = {"steps": 1200, "batch": 16, "context": 64, "layers": 3, "width": 96, "heads": 4}
    for name, default in (sizes | {"sample": 400}).items():
        parser.add_argument(f"--{name}", type=positive, default=default)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.width % arguments.heads != 0:
        parser.error("--width must be a multiple of --heads")
    return arguments


def train(model: GPT, corpus: Corpus, options: argparse.Namespace) -> tuple[float, float]:
    """Returns the last loss, and the seconds that a step takes once it is warm."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    timed_from = min(WARM_UP_STEPS, options.steps - 1)
    for step in (progress := trange(options.steps, desc=f"training on {options.device}")):
        if step == timed_from:
            torch.get_device_module(options.device).synchronize()
            start = time.perf_counter()
        ids, targets = (part.to(options.device) for part in corpus.batch(options.batch))
        loss = model.loss(ids, targets)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 25 == 0:
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    torch.get_device_module(options.device).synchronize()
    return loss.item(), (time.perf_counter() - start) / (options.steps - timed_from)


def main() -> None:
    options = parse_arguments()
    torch.manual_seed(options.seed)
    try:
        text = read_text(options.text) if options.text else project_text()
        corpus = Corpus(text, options.context)
        model = GPT(
            len(corpus.alphabet), options.context, options.layers, options.width, options.heads
        ).to(options.device)
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"error: {error}")

    loss, step_seconds = train(model, corpus, options)
    prompt, _ = corpus.batch(1)
    sample = corpus.decode(islice(model.eval().generate(prompt.to(options.device)), options.sample))
    encoding = sys.stdout.encoding
    print(f"\n{sample.encode(encoding, 'replace').decode(encoding)}\n")
    print(f"loss {loss:.3f}, {step_seconds * 1e3:.1f} ms a step on {options.device}")
    if torch.device(options.device).type == "tpu":
        tpu = torch.get_device_module("tpu")
        totals = tpu.metrics()
        print(
            f"{totals['compiles']} compiles in {totals['compile_seconds']:.1f} s, "
            f"{sum(totals['fallbacks'].values())} CPU fallbacks, "
            f"XLA device: {tpu.get_device_name()}"
        )


if __name__ == "__main__":
    main()
