"""Trains transformers' Llama on a text, and prints a sample."""

from __future__ import annotations

import sys
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor
from transformers import LlamaConfig

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from examples.common import language, text
from examples.common.loop import inference, report, train


def llama(
    vocabulary: int, layers: int, width: int, mlp: int, heads: int, kv_heads: int, tied: bool = True
) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=tied,
    )


SIZES = {
    "tiny": llama(256, layers=2, width=96, mlp=256, heads=4, kv_heads=2),
    "135m": llama(49152, layers=30, width=576, mlp=1536, heads=9, kv_heads=3),
    "1b": llama(128256, layers=16, width=2048, mlp=8192, heads=32, kv_heads=8),
    "8b": llama(128256, layers=32, width=4096, mlp=14336, heads=32, kv_heads=8, tied=False),
}


def main() -> None:
    options = language.parse_flags("llama", __doc__, SIZES)
    data = text.read_text(options.data)
    model, tokenizer = language.load(options, SIZES[options.size])
    corpus = text.Corpus(tokenizer.encode(data), options.context, options.data)
    prompt = corpus.prompt(tokenizer, options.prompt)

    def loss(ids: Tensor, targets: Tensor) -> Tensor:
        logits = model(ids, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    train(model, loss, corpus.batch, options)

    with inference(model, options):
        text.show(tokenizer.decode(language.generate(model, prompt, options.sample)))
    report(options)


if __name__ == "__main__":
    main()
