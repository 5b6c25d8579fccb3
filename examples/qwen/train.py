"""Trains transformers' Qwen3, dense or a mixture of experts, on a text, and prints a sample."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import Qwen3Config, Qwen3MoeConfig

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from examples.common import language, text
from examples.common.loop import inference, report, train


def trunk(layers: int, width: int, heads: int, kv_heads: int, head_width: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_width,
    }


def experts(count: int, active: int, width: int) -> dict[str, Any]:
    return {
        "num_experts": count,
        "num_experts_per_tok": active,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
    }


TINY: dict[str, Any] = {"vocab_size": 256, **trunk(2, 96, heads=4, kv_heads=2, head_width=24)}
SIZES = {
    "tiny": Qwen3Config(**TINY, intermediate_size=256),
    "tiny-moe": Qwen3MoeConfig(**TINY, **experts(count=4, active=2, width=128)),
    "0.6b": Qwen3Config(
        **trunk(28, 1024, 16, 8, 128), intermediate_size=3072, tie_word_embeddings=True
    ),
    "8b": Qwen3Config(**trunk(36, 4096, 32, 8, 128), intermediate_size=12288),
    "30b-a3b": Qwen3MoeConfig(**trunk(48, 2048, 32, 4, 128), **experts(128, 8, 768)),
}


def main() -> None:
    options = language.parse_flags("qwen", __doc__, SIZES)
    data = text.read_text(options.data)
    model, tokenizer = language.load(options, SIZES[options.size])
    corpus = text.Corpus(tokenizer.encode(data), options.context, options.data)
    prompt = corpus.prompt(tokenizer, options.prompt)
    balance = getattr(model.config, "router_aux_loss_coef", 0)
    routing = {"output_router_logits": True} if balance else {}

    def loss(ids: Tensor, targets: Tensor) -> Tensor:
        output = model(ids, use_cache=False, **routing)
        error = F.cross_entropy(output.logits.flatten(0, 1), targets.flatten())
        return error.add(output.aux_loss, alpha=balance) if balance else error

    train(model, loss, corpus.batch, options)

    with inference(model, options):
        text.show(tokenizer.decode(language.generate(model, prompt, options.sample)))
    report(options)


if __name__ == "__main__":
    main()
