"""The memory that activation checkpointing saves, over what it saves in CPU eager."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from . import alone
from .parts import Options, Part, Row, checked_error
from .timing import Figure, tpu

# A block, and the shape of its input. Eight blocks hold about half a gigabyte of activations.
_MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)), (16384, 64)),
    "transformer": (
        lambda: nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True),
        (64, 128, 128),
    ),
}


def _train(name: str, device: str, compiled: bool, checkpointed: bool) -> Row:
    torch.manual_seed(0)
    make_block, shape = _MODELS[name]
    blocks = nn.ModuleList(make_block() for _ in range(8)).to(device)

    def forward(x: Tensor) -> Tensor:
        for block in blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if checkpointed else block(x))
        return x.square().mean()

    loss_of = torch.compile(forward) if compiled else forward
    for _ in range(2):
        blocks.zero_grad()
        loss_of(torch.randn(shape).to(device)).backward()
        norms = [p.grad.norm().item() for p in blocks.parameters() if p.grad is not None]
    mib = alone.high_water_bytes() / 2**20
    return {"mib": mib, "norms": norms, "fallbacks": tpu.metrics()["fallbacks"]}


def _saving(row: str, _options: Options) -> Row:
    name, how = row.split("/")
    runs = [
        alone.call(_train, name, device, device == "tpu" and how == "compiled", checkpointed)
        for device in ("cpu", "tpu")
        for checkpointed in (False, True)
    ]
    want, *got = (torch.tensor(run["norms"]) for run in runs)
    checked_error(got, [want] * len(got), 1e-3)
    mib = [run["mib"] for run in runs]
    saving = (mib[2] - mib[3]) / (mib[0] - mib[1])
    return {"cpu": mib[:2], "tpu": mib[2:], "saving": saving, "fallbacks": runs[-1]["fallbacks"]}


CHECKPOINTING = Part(
    tuple(f"{name}/{how}" for name in _MODELS for how in ("eager", "compiled")),
    ("mlp/eager",),
    _saving,
    {
        "CPU, MiB": "{cpu[0]:.0f}",
        "CPU, checkpointed": "{cpu[1]:.0f}",
        "Systole, MiB": "{tpu[0]:.0f}",
        "Systole, checkpointed": "{tpu[1]:.0f}",
        "Saving over the CPU's": "{saving:.2f}",
    },
    lambda rows: [
        Figure(
            "Saving over the CPU's, lowest",
            min(row["saving"] for row in rows.values()),
            at_least=0.8,
        )
    ],
)
