"""What an architecture gives the benchmark."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn


class Network(NamedTuple):
    model: nn.Module
    # Takes the inputs.
    predict: Callable[..., Tensor]
    # Takes the inputs and then the targets.
    loss: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    targets: tuple[Tensor, ...]


def classifier(model: nn.Module, inputs: tuple[Tensor, ...], labels: Tensor) -> Network:
    """For a model that returns logits, with the classes in dimension 1."""

    def loss(*batch: Tensor) -> Tensor:
        return F.cross_entropy(model(*batch[:-1]), batch[-1])

    return Network(model, model, loss, inputs, (labels,))


def of_transformers(model: Any, labels: Tensor, **inputs: Tensor) -> Network:
    """For a model of transformers, which computes its own loss."""

    def call(*values: Tensor, **more: Tensor) -> Any:
        return model(**dict(zip(inputs, values, strict=True)), **more)

    return Network(
        model,
        lambda *values: call(*values).logits,
        lambda *batch: call(*batch[:-1], labels=batch[-1]).loss,
        tuple(inputs.values()),
        (labels,),
    )


def from_config(head: str, kind: str, **sizes: Any) -> Any:
    """Such as `from_config("CausalLM", "gpt2")`. Sizes that are not given are transformers'."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)
