"""Llama 3's shapes under SimpleFSDP and tensor parallelism, compiled by layer. Run by torchrun."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, LlamaConfig

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from examples.common import simple_fsdp
from examples.llama.train_sharded import PLAN, make_mesh

# The width, the hidden features, the layers, the heads, the vocabulary and a sequence's tokens.
SIZES = {
    "tiny": (256, 512, 3, 8, 512, 16),
    "8b": (4096, 14336, 32, 32, 128256, 8192),
    "70b": (8192, 28672, 80, 64, 128256, 8192),
}


class Recomputed(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(self.layer, *args, use_reentrant=False, **kwargs)


def training(size: str, mesh: DeviceMesh, layers: int | None = None) -> Callable[[], object]:
    """A step of AdamW, on one sequence for each rank of the mesh's "data"."""
    width, hidden, usual_layers, heads, vocabulary, tokens = SIZES[size]
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers or usual_layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=tokens,
    )
    # transformers' layers set a context variable, which need not be set again in backward.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    model = AutoModelForCausalLM.from_config(config)
    for number, layer in enumerate(model.model.layers):
        parallelize_module(layer, mesh["tensor"], PLAN, src_data_rank=None)
        simple_fsdp.shard(layer, mesh["data"], torch.bfloat16)
        model.model.layers[number] = Recomputed(layer)
        model.model.layers[number].compile(fullgraph=True)
    whole_logits = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(model.lm_head, mesh["tensor"], whole_logits, src_data_rank=None)
    for part in (model.model.embed_tokens, model.model.norm, model.lm_head):
        simple_fsdp.shard(part, mesh["data"], torch.bfloat16)
    model.lm_head = torch.compile(torch.nn.Sequential(model.lm_head))
    model.to("tpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    def step() -> None:
        ids = torch.randint(vocabulary, (1, tokens)).to("tpu")
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=list(SIZES))
    parser.add_argument("--tensor-parallel", type=int, default=2, metavar="RANKS")
    parser.add_argument("--layers", type=int)
    options = parser.parse_args()
    dist.init_process_group("tpu_dist")
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    mesh = make_mesh(torch.device("tpu"), options.tensor_parallel)
    step = training(options.size, mesh, options.layers)
    for _ in range(1000):
        step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
