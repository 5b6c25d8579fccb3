"""The broad benchmark's architectures, with random weights.

Their sizes follow a rule that looks only at the CPU, and are not changed to suit a result:

- Widths, heads, vocabularies and the structure of a layer are those of a published size.
- The least batch is one example, or two texts of 128 tokens. While its tuned float32 training step
  takes over 1.8 s on one core of a Zen 3, the layers are halved, and then the batch.
- The batch is then doubled for as long as that brings the step nearer, by ratio, to 0.8 s.

On two cores, that gives steps of roughly 0.3 to 1 s.

A builder imports its library when it is called, so that a process pays only for its own.
"""

from __future__ import annotations

from collections.abc import Callable

from . import plain, text, vision
from .network import Network

ARCHITECTURES: dict[str, Callable[..., Network]] = {
    builder.__name__: builder
    for builder in (
        text.bert,
        text.deberta,
        text.gpt2,
        text.smollm2,
        text.mamba,
        text.t5,
        text.granite_moe,
        text.pythia_long,
        text.whisper,
        text.wav2vec2,
        vision.vit,
        vision.swin,
        vision.resnet50,
        vision.mobilenet,
        vision.convnext,
        vision.detr,
        vision.segformer,
        vision.ddpm,
        vision.dit,
        plain.unet3d,
        plain.lstm,
        plain.gru,
        plain.graphsage,
    )
}
