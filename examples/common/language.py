"""What Llama and Qwen share: they are both causal language models of transformers."""

from __future__ import annotations

import math
import warnings
from argparse import Namespace
from collections.abc import Collection
from typing import Any

from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from . import text
from .errors import attempt, fail
from .flags import Flags


def parse_flags(example: str, description: str | None, sizes: Collection[str]) -> Namespace:
    flags = Flags(example, description, data=text.HELP, sizes=sizes, steps=600, batch=8, lr=3e-3)
    # A model does badly at positions beyond those that it has trained on.
    text.add_flags(flags, context=128, sample=128 - text.PROMPT_TOKENS)
    return flags.start()


class PretrainedTokenizer:
    def __init__(self, name: str) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        # For a folder with no vocabulary, transformers may make up an empty one.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise ValueError("it has no tokenizer. Save one beside its weights.")

    def __len__(self) -> int:
        return len(self.tokenizer)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, verbose=False))

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))


def load(options: Namespace, config: PreTrainedConfig) -> tuple[Any, text.Tokenizer]:
    """`--model` and its tokenizer, or else a model with random weights that reads bytes."""
    if (name := options.model) is None:
        config.bos_token_id = config.eos_token_id = None
        return AutoModelForCausalLM.from_config(config), text.Bytes()
    with attempt(f"load the model {name}"):
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        tokenizer = PretrainedTokenizer(name)
    prompt = len(tokenizer.encode(options.prompt)) if options.prompt else text.PROMPT_TOKENS
    positions = getattr(model.config, "max_position_embeddings", math.inf)
    if max(options.context, prompt + options.sample) > positions:
        fail(f"{name} has {positions} positions. Give a smaller --context, --prompt or --sample.")
    return model, tokenizer


def generate(model: Any, prompt: Tensor, tokens: int) -> list[int]:
    """With a static cache, and the growing row of ids on the CPU, all tokens share a program."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are calling .generate.. with the `input_ids`")
        ids: Tensor = model.generate(
            prompt,
            attention_mask=prompt.new_ones(prompt.shape),
            max_new_tokens=tokens,
            do_sample=True,
            temperature=0.8,
            cache_implementation="static",
            disable_compile=True,
        )
    return ids[0].tolist()
