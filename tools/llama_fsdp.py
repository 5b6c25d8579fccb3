"""Llama-3-8B's shapes under FSDP2, with one sequence of 8,192 tokens a rank. Run by torchrun."""

from __future__ import annotations

import os

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

TOKENS = 8192


def main() -> None:
    torch.distributed.init_process_group("tpu_dist")
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=TOKENS,
    )
    model = AutoModelForCausalLM.from_config(config)
    model.activation_checkpointing_enable()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for _ in range(1000):
        ids = torch.randint(config.vocab_size, (1, TOKENS)).to("tpu")
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
