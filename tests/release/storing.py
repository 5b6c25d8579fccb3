"""Writes the files in stored/. The release and today's code go on from them by the same steps."""

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from examples.mingpt import train

STORED = Path(__file__).with_name("stored")
TINY = "--layers=1 --width=8 --heads=2 --context=8 --batch=4 --lr=0.03 --log-every=1 --sample=20"
BUNDLED = {b"a key": b"an executable"}


def run_mingpt(checkpoint, steps):
    arguments = [STORED / "story.txt", *TINY.split(), "--checkpoint", checkpoint, "--steps", steps]
    with (
        mock.patch.object(sys, "argv", ["train.py", *map(str, arguments)]),
        tempfile.TemporaryFile("w+") as output,
        contextlib.redirect_stdout(output),
    ):
        train.main()
        output.seek(0)
        return output.read()


def resumed_losses():
    with tempfile.TemporaryDirectory() as folder:
        output = run_mingpt(shutil.copy(STORED / "mingpt.pt", folder), steps=7)
    return {step: float(loss) for step, loss in re.findall(r"(step \d+): loss (.*)", output)}


def draws():
    torch.tpu.set_rng_state(torch.load(STORED / "random_state.pt"))
    return {
        "rand": torch.rand(4, device="tpu").tolist(),
        "randn": torch.randn(4, device="tpu").tolist(),
        "randint": torch.randint(1000, (4,), device="tpu").tolist(),
        "randperm": torch.randperm(6, device="tpu").tolist(),
        "dropout": torch.dropout(torch.ones(12, device="tpu"), 0.5, True).tolist(),
        "state": torch.tpu.get_rng_state().tolist(),
    }


def main():
    from torch_tpu._preflight import bundle

    torch.manual_seed(2026)
    torch.rand(5, device="tpu")
    torch.save(torch.tpu.get_rng_state(), STORED / "random_state.pt")
    run_mingpt(STORED / "mingpt.pt", steps=3)
    expected = {"draws": draws(), "losses": resumed_losses()}
    (STORED / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")

    with contextlib.chdir(STORED), open("job.bundle", "wb") as file:
        os.environ["TPU_LIBRARY_PATH"] = "story.txt"
        bundle.write(file, "v6e-1", BUNDLED)


if __name__ == "__main__":
    main()
