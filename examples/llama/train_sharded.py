"""Trains transformers' Llama with FSDP2 and tensor parallelism. Start it with torchrun."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from examples.common import language, parallel, text
from examples.common.errors import fail
from examples.common.flags import Flags, positive
from examples.common.loop import report
from examples.llama.train import SIZES

# Heads and hidden features are divided, so each half of a layer ends in one all-reduce.
PLAN = {
    "self_attn.[qkv]_proj": ColwiseParallel(),
    "self_attn.o_proj": RowwiseParallel(),
    "mlp.gate_proj": ColwiseParallel(),
    "mlp.up_proj": ColwiseParallel(),
    "mlp.down_proj": RowwiseParallel(),
}


def make_mesh(device: torch.device, tensor_ranks: int) -> DeviceMesh:
    shape = (dist.get_world_size() // tensor_ranks, tensor_ranks)
    if device.type == "tpu":
        ranks = torch.get_device_module("tpu").distributed.topology_aware_mesh(shape)
    else:
        ranks = torch.arange(dist.get_world_size()).view(shape)
    return DeviceMesh(device.type, ranks, mesh_dim_names=("data", "tensor"))


def shard(model: Any, mesh: DeviceMesh, dtype: torch.dtype, compiled: bool) -> None:
    """Moves the model to the device a layer at a time, so that it is never there whole."""
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        if mesh["tensor"].size() > 1:
            parallelize_module(layer, mesh["tensor"], PLAN)
        if compiled:
            layer.compile()
        fully_shard(layer, mesh=mesh["data"], mp_policy=policy)
    fully_shard(model, mesh=mesh["data"], mp_policy=policy)


def main() -> None:
    flags = Flags("llama", __doc__, data=text.HELP, sizes=SIZES, steps=600, batch=16, lr=3e-3)
    flags.add_argument("--context", type=positive, default=64, help="default: 64")
    flags.add_argument("--tensor-parallel", type=positive, default=1, metavar="RANKS")
    flags.set_defaults(prompt=None, sample=0)
    options = flags.start()
    model, tokenizer = language.load(options, SIZES[options.size])
    heads, tensor_ranks = model.config.num_key_value_heads, options.tensor_parallel
    if dist.get_world_size() % tensor_ranks or heads % tensor_ranks:
        fail(
            f"--tensor-parallel {tensor_ranks} must divide both the {dist.get_world_size()} ranks "
            f"and the model's {heads} key-value heads."
        )
    ids = tokenizer.encode(text.read_text(options.data))
    corpus = text.Corpus(ids, options.context, options.data)
    mesh = make_mesh(options.device, tensor_ranks)
    shard(model, mesh, getattr(torch, options.dtype), options.compile)
    data_ranks = mesh["data"].get_group()

    def loss(*batch: Tensor) -> Tensor:
        ids, targets = (parallel.share(part, data_ranks).to(options.device) for part in batch)
        logits = model(ids, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    parallel.train(model.train(), loss, corpus.batch, options)
    if dist.get_rank() == 0:
        report(options)


if __name__ == "__main__":
    with parallel.process_group():
        main()
