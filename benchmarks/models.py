"""The six models, each at a size whose AdamW step takes 50 to 500 ms on two CPU cores.

A builder imports its library when it is called, since memory is measured a model at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Step = Callable[[], Tensor]
Loss = Callable[..., Tensor]
# Such as torch.compile.
Transform = Callable[[Loss], Loss]


class Task(NamedTuple):
    model: nn.Module
    loss: Loss
    batch: tuple[Tensor, ...]


def mingpt(
    batch: int = 8, layers: int = 6, width: int = 192, heads: int = 6, tokens: int = 128
) -> Task:
    from examples.mingpt.model import GPT

    model = GPT(128, tokens, layers, width, heads)
    return Task(model, model.loss, tuple(torch.randint(128, (2, batch, tokens))))


def _decoder(kind: str, batch: int, layers: int, **sizes: Any) -> Task:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        kind,
        vocab_size=2048,
        hidden_size=256,
        num_hidden_layers=layers,
        num_attention_heads=8,
        use_cache=False,
        **sizes,
    )
    model = AutoModelForCausalLM.from_config(config)
    tokens = torch.randint(2048, (batch, 128))
    return Task(model, lambda ids: model(input_ids=ids, labels=ids).loss, (tokens,))


def llama(batch: int = 4, layers: int = 6) -> Task:
    return _decoder("llama", batch, layers, intermediate_size=704, num_key_value_heads=2)


def qwen(batch: int = 2, layers: int = 8) -> Task:
    return _decoder(
        "qwen3",
        batch,
        layers,
        intermediate_size=768,
        num_key_value_heads=4,
        head_dim=64,
        tie_word_embeddings=True,
    )


def resnet(batch: int = 16) -> Task:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    config.num_labels = 100
    model = ResNetForImageClassification(config)
    examples = torch.randn(batch, 3, 64, 64), torch.randint(100, (batch,))
    return Task(model, lambda images, labels: model(images, labels=labels).loss, examples)


def dlrm(batch: int = 4096) -> Task:
    from examples.dlrm.model import DLRM

    model = DLRM([10_000] * 26, width=32)
    ids, clicks = torch.randint(10_000, (batch, 26, 2)), torch.randint(2, (batch,)).float()
    return Task(model, model.loss, (torch.randn(batch, 13), ids, clicks))


def unet(batch: int = 8) -> Task:
    from diffusers import UNet2DModel

    model: Any = UNet2DModel(
        sample_size=32,
        layers_per_block=1,
        block_out_channels=(32, 64, 128),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        attention_head_dim=32,
    )
    images, noise = torch.randn(2, batch, 3, 32, 32)

    def loss(images: Tensor, times: Tensor, noise: Tensor) -> Tensor:
        return F.mse_loss(model(images, times).sample, noise)

    return Task(model, loss, (images, torch.randint(1000, (batch,)), noise))


def ensemble(members: int = 50) -> Task:
    """Many small tensors: sixteen a member in its parameters, gradients and optimizer alone."""
    model = nn.ModuleList(
        nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10)) for _ in range(members)
    )

    def loss(features: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([F.cross_entropy(member(features), labels) for member in model]).mean()

    return Task(model, loss, (torch.randn(256, 64), torch.randint(10, (256,))))


def eager(loss: Loss) -> Loss:
    return loss


SIX = ("mingpt", "llama", "qwen", "resnet", "dlrm", "unet")
MODELS: dict[str, Callable[..., Task]] = {
    builder.__name__: builder for builder in (mingpt, llama, qwen, resnet, dlrm, unet, ensemble)
}
# The device, the eager mode, and what is done to the loss.
MODES: dict[str, tuple[str, str, Transform]] = {
    "CPU eager": ("cpu", "cpu", eager),
    "Inductor": ("cpu", "cpu", torch.compile),
    "Strict": ("tpu", "strict", eager),
    "Fused": ("tpu", "fused", eager),
    "Compiled": ("tpu", "fused", torch.compile),
}


def step_of(name: str, device: str, transform: Transform = eager, **sizes: int) -> Step:
    """A full AdamW step, with its batch copied from the host."""
    torch.manual_seed(0)
    model, loss_of, batch = MODELS[name](**sizes)
    loss_of = transform(loss_of)
    optimizer = torch.optim.AdamW(model.train().to(device).parameters(), lr=1e-4)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(*(part.to(device) for part in batch))
        loss.backward()
        optimizer.step()
        return loss

    return step
