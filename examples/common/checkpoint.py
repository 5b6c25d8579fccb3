"""One file with all that a run needs to go on where it stopped, on any device."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .errors import attempt, fail

VERSION = 1
WAY_OUT = "Give another --checkpoint, or delete this one to start again."


@dataclass
class Checkpoint:
    """`about` has what must be the same in a run that resumes, such as the size or the classes."""

    path: Path
    about: Mapping[str, object]
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    device: torch.device

    @property
    def partial(self) -> Path:
        return Path(f"{self.path}.partial")

    def check_writable(self) -> None:
        with attempt(f"write the checkpoint {self.path}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.partial.touch()
            self.partial.unlink()

    def save(self, step: int) -> None:
        """The file is replaced by a rename, so a kill at any moment leaves a whole one."""
        random = {"cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            module = torch.get_device_module(self.device)
            random[self.device.type] = module.get_rng_state(self.device)
        state = {
            "version": VERSION,
            "about": dict(self.about),
            "step": step,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "random": random,
        }
        with attempt(f"write the checkpoint {self.path}"):
            try:
                with self.partial.open("wb") as file:
                    torch.save(state, file)
                    file.flush()
                    os.fsync(file.fileno())
                self.partial.replace(self.path)
            finally:
                self.partial.unlink(missing_ok=True)

    def resume(self) -> int:
        """Returns the number of steps that are done, which is 0 if there is no file yet."""
        if not os.path.exists(self.path):
            return 0
        state = self.read()
        for name, value in self.about.items():
            if (saved := state["about"].get(name)) != value:
                fail(
                    f"the checkpoint {self.path} is from a run whose {name} was {saved!r}, and "
                    f"this run's is {value!r}. {WAY_OUT}"
                )
        with attempt(f"fit the checkpoint {self.path} to this model"):
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["random"]["cpu"])
        if self.device.type != "cpu" and self.device.type in state["random"]:
            module = torch.get_device_module(self.device)
            module.set_rng_state(state["random"][self.device.type], self.device)
        return int(state["step"])

    def read(self) -> dict[str, Any]:
        with attempt(f"read the checkpoint {self.path}"), self.path.open("rb") as file:
            try:
                # torch.load does not verify the archive's checksums.
                if record := zipfile.ZipFile(file).testzip():
                    raise ValueError(f"{record} fails its checksum")
                file.seek(0)
                state = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:
                fail(f"the checkpoint {self.path} is damaged or is not one ({error}). {WAY_OUT}")
        if not isinstance(state, dict) or not {"version", "about"} <= state.keys():
            fail(f"{self.path} is not a checkpoint of these examples. {WAY_OUT}")
        if state["version"] != VERSION:
            fail(
                f"the checkpoint {self.path} has version {state['version']}, and this script "
                f"reads version {VERSION}. {WAY_OUT}"
            )
        return state
