"""TRL's trainers on SmolLM2-135M-Instruct, in float32 and otherwise with their defaults."""

from __future__ import annotations

import random
import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from . import scaled
from .sentences import story

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _says(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def _prompt(draw: random.Random) -> list[dict[str, str]]:
    return _says("user", f"Continue the story. {story(draw, 3)}")


def _train(
    kind: Any, config: Any, rows: list[Any], device: str, options: dict[str, Any], **more: Any
) -> list[float]:
    """The loss and the gradient's norm at each step of one epoch."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = config(
            folder,
            use_cpu=device == "cpu",
            bf16=False,
            num_train_epochs=1,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        trainer = kind(
            model=AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
            processing_class=AutoTokenizer.from_pretrained(MODEL),
            args=arguments,
            train_dataset=Dataset.from_list(rows),
            **more,
        )
        trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [entry[key] for entry in steps for key in ("loss", "grad_norm")]


def sft(device: str, scale: float) -> list[float]:
    draw, batch = random.Random(0), 2
    rows = [
        {"messages": _prompt(draw) + _says("assistant", story(draw, 5))}
        for _ in range(batch * scaled(24, scale))
    ]
    return _train(SFTTrainer, SFTConfig, rows, device, {"per_device_train_batch_size": batch})


def dpo(device: str, scale: float) -> list[float]:
    draw = random.Random(0)
    rows = [
        {
            "prompt": _prompt(draw),
            "chosen": _says("assistant", story(draw, 4)),
            "rejected": _says("assistant", story(draw, 2)),
        }
        for _ in range(scaled(28, scale))
    ]
    return _train(DPOTrainer, DPOConfig, rows, device, {"per_device_train_batch_size": 1})


def _variety(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [float(len(set(completion[0]["content"]))) for completion in completions]


def grpo(device: str, scale: float) -> list[float]:
    draw = random.Random(0)
    rows = [{"prompt": _prompt(draw)} for _ in range(scaled(10, scale))]
    options = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 24}
    return _train(GRPOTrainer, GRPOConfig, rows, device, options, reward_funcs=_variety)
