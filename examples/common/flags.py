"""The flags that every example takes."""

from __future__ import annotations

import argparse
import math
from collections.abc import Collection
from pathlib import Path

import torch

from .errors import attempt, fail

LARGE_MODEL_LR = 1e-4


def count(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError("must not be negative")
    return int(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def rate(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a finite number, and not negative")
    return float(text)


class Flags(argparse.ArgumentParser):
    """`steps`, `batch` and `lr` are the defaults, with which the size "tiny" learns its data."""

    def __init__(
        self,
        example: str,
        description: str | None,
        *,
        data: str,
        sizes: Collection[str],
        steps: int,
        batch: int,
        lr: float,
    ) -> None:
        super().__init__(description=description)
        self.tiny_lr = lr
        self.set_defaults(example=example)
        add = self.add_argument
        add("data", nargs="?", type=Path, help=data)
        add("--device", default="tpu", help="default: tpu")
        add("--mode", choices=["fused", "strict", "debug"], help="the tpu's eager mode")
        add("--compile", action="store_true", help="use torch.compile")
        add(
            "--dtype",
            choices=["float32", "bfloat16"],
            default="float32",
            help="bfloat16 is autocast, over float32 weights",
        )
        start = self.add_mutually_exclusive_group().add_argument
        start("--size", choices=list(sizes), default="tiny", help="start from random weights")
        start("--model", help="start from these weights: a name on the Hub, or a folder")
        add("--steps", type=count, default=steps, help=f"default: {steps}; 0 only infers")
        add("--batch", type=positive, default=batch, help=f"default: {batch}")
        add("--lr", type=rate, help=f"default: {lr} for a tiny model, else {LARGE_MODEL_LR}")
        add("--seed", type=int, default=0)
        add("--checkpoint", type=Path, help="a file to save to, and to resume from if it exists")
        add("--save-every", type=positive, default=200, metavar="STEPS", help="default: 200")
        add("--log-every", type=positive, metavar="STEPS", help="print the loss this often")

    def start(self) -> argparse.Namespace:
        """Parses the command line, and applies the seed and the mode."""
        options = self.parse_args()
        if options.lr is None:
            tiny = options.size.startswith("tiny") and options.model is None
            options.lr = self.tiny_lr if tiny else LARGE_MODEL_LR
        with attempt(f"use --device {options.device}"):
            options.device = torch.device(options.device)
            torch.empty(0, device=options.device)
        if options.mode:
            if options.device.type != "tpu":
                fail(f"--mode is for the tpu, and --device is {options.device}. Leave one out.")
            torch.get_device_module("tpu").eager_mode = options.mode
        with attempt(f"use --seed {options.seed}"):
            torch.manual_seed(options.seed)
        return options
