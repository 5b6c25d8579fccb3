"""FlexAttention, sparse gradients, int8 weights and the loss that holds no logits."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import flex_attention as flex

from _systole.host import resident_bytes

from . import alone
from .timing import Figure, Work, interleaved, tpu

_WINDOW, _CLASSES = 256, 128_000


def _is_near(_batch: Any, _head: Any, query: Any, key: Any) -> Any:
    return (key <= query) & (query - key < _WINDOW)


def _attention(length: int, with_blocks: bool = True) -> Work:
    """Forward and backward, with a mask that is made beforehand."""
    q, k, v = (torch.randn(1, 4, length, 64).to("tpu").requires_grad_() for _ in range(3))
    attend: Any
    options: dict[str, Any]
    if with_blocks:
        mask = flex.create_block_mask(_is_near, None, None, length, length, "cpu").to("tpu")
        attend, options = torch.compile(flex.flex_attention, dynamic=False), {"block_mask": mask}
    else:
        whole: Any = flex.create_mask(_is_near, 1, 1, length, length, "cpu").to("tpu")
        attend, options = F.scaled_dot_product_attention, {"attn_mask": whole}

    def step() -> object:
        output = attend(q, k, v, **options)
        return torch.autograd.grad(output, (q, k, v), output.detach())

    return step


def _loss(tokens: int, is_fused: bool) -> Work:
    x, weight = (torch.randn(rows, 128).to("tpu").requires_grad_() for rows in (tokens, _CLASSES))
    target = torch.randint(_CLASSES, (tokens,)).to("tpu")

    def step() -> object:
        if is_fused:
            loss = tpu.ops.linear_cross_entropy(x, weight, target)
        else:
            loss = F.cross_entropy(F.linear(x, weight), target)
        return loss, torch.autograd.grad(loss, (x, weight))

    return step


def peak_growth(name: str, *arguments: Any) -> int:
    """Of a step that is compiled already, with the inputs on the device."""
    makers: dict[str, Callable[..., Work]] = {"attention": _attention, "loss": _loss}
    step, held = makers[name](*arguments), list[object]()
    for _ in range(2):
        held.clear()
        tpu.empty_cache()
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_bytes()
        held.append(step())
        tpu.synchronize()
    return alone.high_water_bytes() - before


def _peaks(name: str, *cases: tuple[Any, ...]) -> list[int]:
    peaks = [alone.call(peak_growth, name, *case) for case in cases]
    print(f"{name}, MiB: " + ", ".join(f"{peak / 2**20:.0f}" for peak in peaks))
    return peaks


def _times(rivals: dict[str, Work], rounds: int, least_calls: int = 4) -> list[float]:
    named = {f"fused {name}": work for name, work in rivals.items()}
    seconds = interleaved(named, rounds, least_calls=least_calls)
    print("ms: " + ", ".join(f"{name[6:]} {1e3 * value:.2f}" for name, value in seconds.items()))
    return list(seconds.values())


def flex_attention(rounds: int) -> Iterator[Figure]:
    rivals = {
        "4,096": _attention(4096),
        "8,192": _attention(8192),
        "dense": _attention(8192, False),
    }
    short, long, dense = _times(rivals, rounds, least_calls=1)
    yield Figure("FlexAttention's time, 8,192 tokens over 4,096", long / short, at_most=2.5)
    yield Figure("FlexAttention's speed over a dense mask's", dense / long, at_least=4)
    small, large = _peaks("attention", (4096,), (8192,))
    yield Figure("FlexAttention's memory, 8,192 tokens over 4,096", large / small, at_most=2.5)


def _sparse_step(rows: int, kind: Callable[..., torch.optim.Optimizer]) -> Work:
    table = nn.Embedding(rows, 16, sparse=True, device="tpu")
    optimizer = kind(list(table.parameters()), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        table(torch.randint(rows, (4000,)).to("tpu")).square().sum().backward()
        optimizer.step()

    return step


def sparse_steps(rounds: int) -> Iterator[Figure]:
    for kind in (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam):
        rivals = {f"{rows:,}": _sparse_step(rows, kind) for rows in (100_000, 10_000_000)}
        small, large = _times(rivals, rounds, least_calls=16)
        yield Figure(
            f"{kind.__name__}'s step, 10 million rows over 100,000", large / small, at_most=2
        )


@torch.no_grad()
def int8_weights(rounds: int) -> Iterator[Figure]:
    """One token through the four feed-forward blocks of a decoder 2,048 wide."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    blocks = [(nn.Linear(2048, 8192), nn.GELU(), nn.Linear(8192, 2048)) for _ in range(4)]
    model = nn.Sequential(*(layer for block in blocks for layer in block)).bfloat16()
    quantize_(small := copy.deepcopy(model), Int8WeightOnlyConfig(set_inductor_config=False))
    sizes = []
    for each in (model, small):
        before = tpu.memory_allocated()
        each.to("tpu")
        sizes.append(tpu.memory_allocated() - before)
    yield Figure("int8 weights' memory over bfloat16's", sizes[1] / sizes[0], at_most=0.55)
    x = torch.randn(1, 2048).bfloat16().to("tpu")
    rivals: dict[str, Work] = {"bfloat16": lambda: model(x).cpu(), "int8": lambda: small(x).cpu()}
    wide, narrow = _times(rivals, rounds)
    yield Figure("int8 weights' decoding speed over bfloat16's", wide / narrow, at_least=1)


def fused_loss(_rounds: int) -> Iterator[Figure]:
    fused, plain = _peaks("loss", (1024, True), (1024, False))
    yield Figure("linear_cross_entropy's memory over the plain loss's", fused / plain, at_most=0.25)
