"""Trains a DLRM whose tables are dealt out to the ranks. Start it with torchrun."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from examples.common import parallel
from examples.common.errors import fail
from examples.common.flags import Flags
from examples.common.loop import autocast, report
from examples.dlrm.clicks import DENSE_FEATURES, Criteo, Simulated
from examples.dlrm.model import DLRM
from examples.dlrm.train import SIZES, Size


class WithoutTables(DLRM):
    def __init__(self, size: Size, tables: int) -> None:
        super().__init__([1] * tables, size.width, DENSE_FEATURES, size.bottom, size.top)
        del self.tables

    def forward(self, dense: Tensor, bags: Sequence[Tensor]) -> Tensor:  # type: ignore[override]
        return self.interact(self.bottom(dense), bags)


class ShardedDLRM(nn.Module):
    """A rank looks up its own tables for the whole batch, and runs the MLPs on its own records."""

    def __init__(self, size: Size, tables: int, device: torch.device) -> None:
        super().__init__()
        self.ranks, self.count = dist.get_world_size(), tables
        self.mlps = DistributedDataParallel(WithoutTables(size, tables).to(device))
        self.tables, seed, bound = nn.ModuleDict(), torch.initial_seed(), size.rows**-0.5
        for index in range(dist.get_rank(), tables, self.ranks):
            # A table starts the same whichever rank has it.
            generator = torch.Generator().manual_seed(seed + index)
            weight = torch.empty(size.rows, size.width).uniform_(-bound, bound, generator=generator)
            self.tables[str(index)] = nn.EmbeddingBag.from_pretrained(
                weight.to(device), freeze=False, mode="sum"
            )

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        """From this rank's dense features, and all ranks' ids."""
        bags = [table(ids[:, int(index)]) for index, table in self.tables.items()]
        # With equal parts, the ranks need not tell each other their sizes.
        each = -(-self.count // self.ranks)
        mine = F.pad(torch.stack(bags, dim=1), (0, 0, 0, each - len(bags)))
        # The loss is the mean of the ranks' losses, and DDP averages only the MLPs' gradients.
        mine.register_hook(lambda gradient: gradient / self.ranks)
        theirs = all_to_all_single_autograd(mine, None, None, self.mlps.process_group)
        by_table = theirs.unflatten(0, (self.ranks, -1)).permute(2, 0, 1, 3).flatten(0, 1)
        logits: Tensor = self.mlps(dense, by_table[: self.count].unbind())
        return logits


def main() -> None:
    about = "a log in Criteo's format; default: simulated users"
    flags = Flags("dlrm", __doc__, data=about, sizes=SIZES, steps=600, batch=256, lr=1e-2)
    options = flags.start()
    size = SIZES[options.size]
    data = Criteo(options.data, size.rows) if options.data else Simulated(size.tables, size.rows)
    if options.model:
        fail("--model is for train.py. Here, start from a --checkpoint.")
    if dist.get_world_size() > data.tables:
        fail(f"{dist.get_world_size()} ranks cannot share out {data.tables} tables.")
    model = ShardedDLRM(size, data.tables, options.device)
    if options.compile:
        model.mlps.compile()

    def loss(dense: Tensor, ids: Tensor, clicks: Tensor) -> Tensor:
        dense, clicks = (parallel.share(part).to(options.device) for part in (dense, clicks))
        with autocast(options):
            return F.binary_cross_entropy_with_logits(model(dense, ids.to(options.device)), clicks)

    parallel.train(model, loss, data.batch, options)
    if dist.get_rank() == 0:
        report(options)


if __name__ == "__main__":
    with parallel.process_group():
        main()
