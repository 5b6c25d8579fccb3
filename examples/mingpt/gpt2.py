"""Loads OpenAI's GPT-2, or a model of its family, into our GPT."""

from __future__ import annotations

from transformers import AutoModelForCausalLM

from examples.common.errors import attempt, fail
from examples.common.language import PretrainedTokenizer
from examples.mingpt.model import GPT

RENAMES = {
    "transformer.wte.": "tokens.",
    "transformer.wpe.": "positions.",
    "transformer.h.": "blocks.",
    "transformer.ln_f.": "norm.",
    "lm_head.": "head.",
    ".ln_1.": ".attention_norm.",
    ".attn.c_attn.": ".qkv.",
    ".attn.c_proj.": ".mix.",
    ".ln_2.": ".mlp.0.",
    ".mlp.c_fc.": ".mlp.1.",
    ".mlp.c_proj.": ".mlp.3.",
}


def load(name: str, context: int) -> tuple[GPT, PretrainedTokenizer]:
    with attempt(f"load the model {name}"):
        source = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        tokenizer = PretrainedTokenizer(name)
    config = source.config
    if config.model_type != "gpt2":
        fail(f"{name} is a {config.model_type}, and minGPT takes the weights of a GPT-2.")
    if context > config.n_positions:
        fail(f"{name} has {config.n_positions} positions. Give a --context of at most that.")
    weights = {}
    for key, weight in source.state_dict().items():
        # GPT-2 stores the matrices of its linear layers transposed.
        transposed = ".c_" in key and weight.dim() == 2
        for theirs, ours in RENAMES.items():
            key = key.replace(theirs, ours)
        weights[key] = weight.T if transposed else weight
    weights["positions.weight"] = weights["positions.weight"][:context]
    model = GPT(
        config.vocab_size, context, config.n_layer, config.n_embd, config.n_head, gelu="tanh"
    )
    with attempt(f"fit {name} to minGPT"):
        model.load_state_dict(weights)
    return model, tokenizer
